package middleware_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
)

type transientError struct{}

func (*transientError) Error() string { return "try later" }

func TestRetryPoliciesAreExact(t *testing.T) {
	typed := middleware.Retry{
		MaxAttempts: 5, Initial: time.Second, Multiplier: 2, Max: 10 * time.Second, If: middleware.As[*transientError],
	}
	wrapped := fmt.Errorf("charge: %w", errors.Join(io.EOF, &transientError{}))
	for name, c := range map[string]struct {
		retry  middleware.Retry
		err    error
		calls  []float64
		reason broker.Reason
	}{
		"three attempts in all": {middleware.Retry{MaxAttempts: 3}, errDown, []float64{0, 1, 3}, broker.Exhausted},
		"2s by 1.5 up to 5s": {
			middleware.Retry{MaxAttempts: 6, Initial: 2 * time.Second, Multiplier: 1.5, Max: 5 * time.Second},
			errDown, []float64{0, 2, 5, 9.5, 14.5, 19.5}, broker.Exhausted,
		},
		"the type that is retried": {typed, wrapped, []float64{0, 1, 3, 7, 15}, broker.Exhausted},
		"another type":             {typed, errDown, []float64{0}, broker.Permanent},
		"unless":                   {middleware.Retry{Unless: middleware.Is(errDown, io.EOF)}, wrapped, []float64{0}, broker.Permanent},
		"zero value":               {middleware.Retry{}, errDown, []float64{0, 1, 3, 7, 15}, broker.Exhausted},
		"one attempt":              {middleware.Retry{MaxAttempts: 1}, errDown, []float64{0}, broker.Exhausted},
		"permanent":                {middleware.Retry{}, fmt.Errorf("x: %w", router.Permanent(errDown)), []float64{0}, broker.Permanent},
		"immediate first":          {middleware.Retry{Immediate: 2}, errDown, []float64{0, 0, 0, 1, 3}, broker.Exhausted},
		"RetryAfter beats the rule, the cap and immediate retries": {
			middleware.Retry{MaxAttempts: 3, Immediate: 1, Max: time.Second, If: middleware.Is(io.EOF)},
			router.RetryAfter(7*time.Second, errDown), []float64{0, 7, 14}, broker.Exhausted,
		},
	} {
		t.Run(name, func(t *testing.T) {
			everywhere(t, func(r *rig) {
				r.consume(failWith(c.err), r.poison(), c.retry)
				r.send("A")
				pass(time.Hour)
				r.wantCalls(c.calls...)
				r.wantParked(c.reason, len(c.calls))
			})
		})
	}
}

func TestPostponementSpendsNoAttempt(t *testing.T) {
	everywhere(t, func(r *rig) {
		later := router.Postpone(4*time.Second, nil)
		r.consume(script(later, errDown, later, later), r.poison(), middleware.Retry{MaxAttempts: 2, Immediate: 1})
		r.send("A")
		pass(time.Hour)
		r.wantCalls(0, 4, 4, 8, 12)
		r.wantAttempts(1, 1, 2, 2, 2)
		r.wantNoneParked()
	})
}

func TestPanicSpendsAnAttempt(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.consume(func(*message.Message) error { panic("boom") }, r.poison(), middleware.Retry{MaxAttempts: 2})
		r.send("A")
		pass(time.Hour)
		if f := r.wantParked(broker.Exhausted, 2); f.Error != "panic: boom" {
			r.Errorf("error %q", f.Error)
		}
	})
}

func TestRetryAloneParksOnAnAdapter(t *testing.T) {
	for _, s := range []setting{oursOnAdapter, stockOnAdapter} {
		s.run(t, func(r *rig) {
			r.consume(failWith(errDown), middleware.Retry{MaxAttempts: 2})
			r.send("A")
			pass(time.Hour)
			r.wantParked(broker.Exhausted, 2)
		})
	}
}

func TestMessageThatCannotBeParkedIsKeptAndDoesNotSpin(t *testing.T) {
	stockOnPlain.run(t, func(r *rig) {
		r.consume(script(errDown, errDown), middleware.Retry{MaxAttempts: 1})
		r.send("A")
		pass(time.Hour)
		r.wantCalls(0, 1, 2)
	})
}

func TestJitterStaysWithinItsShareAndTheCap(t *testing.T) {
	handle := middleware.Retry{MaxAttempts: 1 << 30, Initial: 8 * time.Second, Max: 10 * time.Second, Jitter: 0.5}.
		Middleware(func(*message.Message) ([]*message.Message, error) { return nil, errDown })
	for attempt, least := range map[int]time.Duration{1: 4 * time.Second, 100_000: 5 * time.Second} {
		seen := map[time.Duration]bool{}
		for range 100 {
			m, d := delivered(context.Background(), "A")
			d.Attempt = attempt
			_, _ = handle(m)
			if d.Verdict.Delay < least || d.Verdict.Delay > 10*time.Second {
				t.Fatalf("attempt %d waits %v", attempt, d.Verdict.Delay)
			}
			seen[d.Verdict.Delay] = true
		}
		if len(seen) < 90 {
			t.Errorf("attempt %d has only %d different waits in 100", attempt, len(seen))
		}
	}
}

// delivered returns a message as an adapter hands it over.
func delivered(ctx context.Context, id string) (*message.Message, *broker.Delivery) {
	m := message.NewMessage(id, nil)
	d := &broker.Delivery{ID: id, Metadata: m.Metadata, Queue: "orders", Attempt: 1, CanWait: true, CanPark: true}
	m.SetContext(broker.WithDelivery(ctx, d))
	return m, d
}

func TestAttemptThatIsCutShortGetsNoVerdict(t *testing.T) {
	ctx, cancel := context.WithCancel(context.Background())
	m, d := delivered(ctx, "A")
	handle := chain(func(m *message.Message) ([]*message.Message, error) {
		cancel()
		return nil, m.Context().Err()
	}, middleware.Poison{}, middleware.Retry{MaxAttempts: 1})
	if _, err := handle(m); !errors.Is(err, context.Canceled) || d.Verdict.Action != "" || d.Attempt != 1 {
		t.Errorf("error %v, verdict %+v, attempt %d", err, d.Verdict, d.Attempt)
	}
}

func TestRetryWithNoRouterWaitsUntilItsContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		calls, began := 0, time.Now()
		m := message.NewMessageWithContext(ctx, "A", nil)
		_, err := middleware.Retry{}.Middleware(func(*message.Message) ([]*message.Message, error) {
			calls++
			return nil, errDown
		})(m)
		if !errors.Is(err, errDown) || calls != 3 || time.Since(began) != 5*time.Second || m.Context() != ctx {
			t.Errorf("error %v after %d calls and %v", err, calls, time.Since(began))
		}
	})
}

func chain(handle message.HandlerFunc, stack ...router.Middleware) message.HandlerFunc {
	for i := len(stack) - 1; i >= 0; i-- {
		handle = stack[i].Middleware(handle)
	}
	return handle
}
