package middleware_test

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/store"
)

func TestEachAttemptHasItsOwnDeadline(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.consume(func(m *message.Message) error {
			<-m.Context().Done()
			return errors.New("interrupted")
		}, r.poison(), middleware.Retry{MaxAttempts: 3, Immediate: 1}, middleware.Timeout{After: 10 * time.Second})
		r.send("A")
		pass(time.Hour)
		r.wantCalls(0, 10, 21)
		if f := r.wantParked(broker.Exhausted, 3); !strings.Contains(f.Error, "timed out after 10s: interrupted") {
			r.Errorf("error %q", f.Error)
		}
	})
}

func TestLateSuccessStandsAndItsFollowUpsGoOut(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.publisher = flakyPublisher{r.broker, func(m *message.Message) error { return m.Context().Err() }}
		r.start(func(m *message.Message) ([]*message.Message, error) {
			time.Sleep(2 * time.Minute)
			return []*message.Message{message.NewMessageWithContext(m.Context(), "E", nil)}, nil
		}, r.poison(), middleware.Idempotency{Store: store.NewMemory(), Scope: "s"}, middleware.Timeout{})
		r.send("A")
		pass(time.Hour)
		r.wantCalls(0)
		r.wantNoneParked()
		if n := r.events.len(); n != 1 {
			r.Errorf("%d events, want 1", n)
		}
	})
}

func TestBrokerOutageLongerThanTheTimeoutSpendsNoAttempt(t *testing.T) {
	oursOnAdapter.run(t, func(r *rig) {
		r.publisher = flakyPublisher{r.broker, func(*message.Message) error {
			if time.Since(r.began) < 10*time.Minute {
				return broker.ErrUnavailable
			}
			return nil
		}}
		r.start(followUp, middleware.Retry{MaxAttempts: 1}, middleware.Timeout{After: time.Second})
		r.send("A")
		pass(time.Hour)
		r.wantCalls(0)
		r.wantNoneParked()
	})
}

func followUp(m *message.Message) ([]*message.Message, error) {
	return []*message.Message{message.NewMessage(m.UUID+"-charged", nil)}, nil
}
