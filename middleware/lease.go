package middleware

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/backstop/backstop/store"
)

// lease keeps a claim alive. For a handler that is done within a third of the
// lease, that costs one timer and no goroutine.
type lease struct {
	claim  store.Claim
	length time.Duration
	// ctx is the handler's. It is cancelled if the claim is lost.
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer

	renewing    sync.WaitGroup
	mu          sync.Mutex
	ended       bool
	stopRenewal context.CancelFunc
}

func keep(ctx context.Context, claim store.Claim, length time.Duration) *lease {
	l := &lease{claim: claim, length: length}
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	l.timer = time.AfterFunc(length/3, l.renew)
	return l
}

// renew runs until the lease is ended or lost. It outlives the message's context,
// since a handler may, and must not be joined by a twin meanwhile.
func (l *lease) renew() {
	ctx, stop := context.WithCancel(context.WithoutCancel(l.ctx))
	defer stop()
	l.mu.Lock()
	if l.ended {
		l.mu.Unlock()
		return
	}
	l.stopRenewal = stop
	l.renewing.Add(1)
	l.mu.Unlock()
	defer l.renewing.Done()

	expires := time.Now().Add(l.length - l.length/3)
	for {
		asked, pause := time.Now(), l.length/3
		switch err := l.renewBy(ctx, expires); {
		case err == nil:
			expires = asked.Add(l.length)
		case errors.Is(err, store.ErrLost):
			l.cancel(err)
			return
		case !time.Now().Before(expires):
			l.cancel(fmt.Errorf("%w: its lease ran out: %w", store.ErrLost, err))
			return
		default:
			pause = min(l.length/10, time.Until(expires))
		}
		if !sleep(ctx, pause) {
			return
		}
	}
}

func (l *lease) renewBy(ctx context.Context, deadline time.Time) error {
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	return l.claim.Renew(ctx)
}

// lost says why the handler was stopped, if that was for a lost claim.
func (l *lease) lost() error {
	if cause := context.Cause(l.ctx); errors.Is(cause, store.ErrLost) {
		return cause
	}
	return nil
}

// end stops the renewal and calls last, the claim's Complete or Release, even if
// the message's context has ended.
func (l *lease) end(last func(context.Context) error) error {
	defer l.cancel(nil)
	if !l.timer.Stop() {
		l.mu.Lock()
		l.ended = true
		if l.stopRenewal != nil {
			l.stopRenewal()
		}
		l.mu.Unlock()
		l.renewing.Wait()
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(l.ctx), storeTimeout)
	defer cancel()
	return last(ctx)
}
