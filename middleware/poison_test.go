package middleware_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
)

func TestPoisonAloneParksAnyError(t *testing.T) {
	for err, reason := range map[error]broker.Reason{
		errDown:                               broker.Exhausted,
		router.RetryAfter(time.Hour, errDown): broker.Exhausted,
		router.Permanent(errDown):             broker.Permanent,
	} {
		everywhere(t, func(r *rig) {
			r.consume(script(router.Postpone(2*time.Second, nil), err), r.poison())
			r.send("A")
			pass(time.Minute)
			r.wantCalls(0, 2)
			r.wantParked(reason, 1)
		})
	}
}

func TestParkedMessageSaysTheSameEverywhere(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.consume(failWith(errDown), r.poison(), middleware.Retry{MaxAttempts: 3})
		m := message.NewMessage("A", []byte("body"))
		m.Metadata.Set("tenant", "acme")
		r.publish(m)
		pass(time.Minute)
		got := r.wantParked(broker.Exhausted, 3)
		want := broker.Failure{
			Reason: broker.Exhausted, Error: errDown.Error(), Queue: "orders", Route: "charge", RoutingKey: "orders",
			Attempts: 3, FirstAt: r.began.UTC(), At: r.began.Add(3 * time.Second).UTC(),
		}
		if got != want {
			r.Errorf("failure\n got %+v\nwant %+v", got, want)
		}
		if p := r.parked.all()[0]; p.UUID != "A" || string(p.Payload) != "body" || p.Metadata["tenant"] != "acme" {
			r.Errorf("parked %q %q %v", p.UUID, p.Payload, p.Metadata)
		}
	})
}

func TestPublishedCopyKeepsItsFormat(t *testing.T) {
	want, err := os.ReadFile("testdata/parked.golden")
	if err != nil {
		t.Fatal(err)
	}
	stockOnPlain.run(t, func(r *rig) {
		r.consume(failWith(errors.New("bad \xff byte")), r.poison(), middleware.Retry{MaxAttempts: 2})
		r.send("A")
		pass(time.Minute)
		r.wantParked(broker.Exhausted, 2)
		var got strings.Builder
		headers := r.parked.all()[0].Metadata
		for _, name := range slices.Sorted(maps.Keys(headers)) {
			fmt.Fprintf(&got, "%s: %+q\n", name, headers[name])
		}
		if got.String() != string(want) {
			r.Errorf("headers:\n%swant:\n%s", &got, want)
		}
	})
}

func TestPoisonHoldsAMessageWhileItsPublishFails(t *testing.T) {
	for _, s := range []setting{oursOnPlain, stockOnPlain} {
		s.run(t, func(r *rig) {
			poison := r.poison()
			poison.Publisher = flakyPublisher{r.broker, script(slices.Repeat([]error{errDown}, 50)...)}
			r.consume(failWith(errDown), poison)
			r.send("A")
			pass(time.Hour)
			r.wantCalls(0)
			r.wantParked(broker.Exhausted, 1)
		})
	}
}

func TestPoisonDoesNotAckWhatItCouldNotPublish(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		poison := middleware.Poison{Publisher: flakyPublisher{fault: failWith(errDown)}, Topic: "failed"}
		_, err := poison.Middleware(func(*message.Message) ([]*message.Message, error) {
			return nil, errors.New("bad")
		})(message.NewMessageWithContext(ctx, "A", nil))
		if !errors.Is(err, errDown) {
			t.Errorf("error %v", err)
		}
	})
}

func TestRecordLeakedByGochannelIsNotUsed(t *testing.T) {
	stockOnPlain.run(t, func(r *rig) {
		failed := r.poison()
		leaky := gochannel.NewGoChannel(gochannel.Config{PreserveContext: true}, nil)
		r.Cleanup(func() { failed.Publisher.Close() })
		r.broker, r.publisher = leaky, leaky
		r.consume(failWith(errDown), failed, middleware.Retry{MaxAttempts: 2})
		earlier, record := delivered(context.Background(), "A")
		record.Queue, record.Attempt = "upstream", 7
		r.publish(message.NewMessageWithContext(earlier.Context(), "A", nil))
		pass(time.Minute)
		r.wantAttempts(1, 2)
		r.wantParked(broker.Exhausted, 2)
		if record.Verdict.Action != "" {
			r.Errorf("the other message got the verdict %+v", record.Verdict)
		}
	})
}

func TestRecordFollowsACopyOfItsMessage(t *testing.T) {
	copying := router.MiddlewareFunc(func(next message.HandlerFunc) message.HandlerFunc {
		return func(m *message.Message) ([]*message.Message, error) { return next(m.CopyWithContext()) }
	})
	everywhere(t, func(r *rig) {
		r.consume(failWith(errDown), r.poison(), copying, middleware.Retry{MaxAttempts: 2})
		r.send("A")
		pass(time.Minute)
		r.wantParked(broker.Exhausted, 2)
	})
}
