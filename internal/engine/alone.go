package engine

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/transport"
	"github.com/backstop/backstop/internal/wire"
)

// alonePoll is how often a consumer looks for suspects that another has moved.
const alonePoll = 5 * time.Second

// followAlone runs the messages of the last lane, each with no handler beside it.
// It fetches one only when the others have stopped: a delivery that waited for its
// turn would be charged with their crashes.
func (s *session) followAlone(ctx context.Context) {
	if s.config.Alone == nil {
		return
	}
	queue := s.work.AloneQueue()
	what := fmt.Sprintf("queue %q cannot be consumed", queue)
	defer s.troubles.Set(what, nil)
	patience := time.Second
	for d := s.awaitDemand(ctx); d != nil; d = s.awaitDemand(ctx) {
		depth, err := s.engine.transport.InspectQueue(ctx, queue)
		if errors.Is(err, broker.ErrNotFound) {
			err = s.find(ctx, queue)
		}
		if ctx.Err() == nil && !errors.Is(err, broker.ErrUnavailable) {
			s.troubles.Set(what, err)
		}
		if depth.Ready > 0 {
			reopen, cleared := s.engine.gate.clear(d.ctx, patience)
			if cleared && s.runAlone(d, reopen) {
				patience = time.Second
				continue
			}
			if !cleared {
				patience = min(2*patience, time.Hour)
			}
		}
		select {
		case <-s.movedAlone:
		case <-time.After(alonePoll):
		case <-ctx.Done():
		}
	}
}

// runAlone handles one message, if there is one, and then reopens the gate.
func (s *session) runAlone(d *demand, reopen func()) bool {
	delivery, found, err := s.channel.Get(s.ctx, s.work.AloneQueue())
	if err != nil || !found {
		reopen()
		return false
	}
	r := s.receive(delivery, &feed{lane: aloneLane, wanted: d.ctx})
	if r == nil {
		reopen()
		return true
	}
	r.done = make(chan struct{})
	over := make(chan struct{})
	// The session must be able to end under a handler that does not.
	go func() {
		defer close(over)
		defer reopen()
		s.config.Alone(r)
		select {
		case <-r.done:
		case <-s.ctx.Done():
		case <-time.After(slowCopy): // A copy that cannot be sent must not stop every route.
		}
	}()
	select {
	case <-over:
	case <-s.ctx.Done():
	}
	if s.ctx.Err() != nil && !errors.Is(context.Cause(s.ctx), transport.ErrConsumerTimeout) {
		s.pardon.grant(&delivery.Envelope)
	}
	return true
}

// pardon remembers a suspect whose channel was lost while the process lived on.
// The broker counts that like a crash, but an outage must not park a message.
type pardon struct {
	fingerprint atomic.Pointer[[sha256.Size]byte]
}

func fingerprint(e *broker.Envelope) [sha256.Size]byte {
	return sha256.Sum256(append([]byte(wire.ID(e)), e.Body...))
}

func (p *pardon) grant(e *broker.Envelope) { p.fingerprint.Store(new(fingerprint(e))) }

func (p *pardon) take(e *broker.Envelope) bool {
	f := p.fingerprint.Load()
	return f != nil && *f == fingerprint(e) && p.fingerprint.CompareAndSwap(f, nil)
}
