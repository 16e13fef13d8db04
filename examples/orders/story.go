package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/errgroup"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/router"
	"github.com/backstop/backstop/store"
)

var scenes = []struct{ title, id, body string }{
	{"A good order is charged.", "A-1", `{"id":"A-1","amount_cents":1200,"card":"ok"}`},
	{"The shop sends the same order again.", "A-1", `{"id":"A-1","amount_cents":1200,"card":"ok"}`},
	{"The gateway has a bad moment.", "A-2", `{"id":"A-2","amount_cents":4500,"card":"flaky"}`},
	{"The gateway stays down.", "A-3", `{"id":"A-3","amount_cents":800,"card":"down"}`},
	{"A declined card is not worth a retry.", "A-4", `{"id":"A-4","amount_cents":9900,"card":"declined"}`},
	{"Nor is a body that was cut off.", "A-5", `{"id":`},
}

// tell runs the service, sends it the scenes' orders one by one, and writes down
// what it sees happen to each.
func tell(ctx context.Context, out io.Writer, s service) error {
	n := &narrator{Store: s.store, out: out, skipped: make(chan struct{}, 1)}
	s.store = n
	r := router.New(router.Config{Logger: slog.New(slog.DiscardHandler)})
	r.Use(n)
	s.addTo(r)

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return r.Run(ctx) })
	group.Go(func() error {
		defer stop()
		return n.play(ctx, s.bus)
	})
	return group.Wait()
}

// narrator watches from three places: the queues where orders end up, the
// outside of the middleware stack, and the idempotency store.
type narrator struct {
	store.Store
	out     io.Writer
	skipped chan struct{}
}

func (n *narrator) say(what, format string, args ...any) {
	fmt.Fprintf(n.out, "   %-8s %s\n", what, fmt.Sprintf(format, args...))
}

func (n *narrator) play(ctx context.Context, b bus) error {
	charged, err := b.Subscribe(ctx, "orders.charged")
	if err != nil {
		return err
	}
	parked, err := b.Subscribe(ctx, "orders.failed")
	if err != nil {
		return err
	}
	for i, scene := range scenes {
		fmt.Fprintf(n.out, "%d. %s\n", i+1, scene.title)
		n.say("sent", "%s", scene.body)
		if err := b.Exchange("orders").Publish("order.created", message.NewMessage(scene.id, []byte(scene.body))); err != nil {
			return err
		}
		var last *message.Message
		select {
		case <-n.skipped:
			n.say("skipped", "message %s was handled before, so the card is not charged twice\n", scene.id)
			continue
		case last = <-charged:
		case last = <-parked:
		}
		if last == nil { // the subscriptions have ended
			return ctx.Err()
		}
		if f := router.Delivery(last.Context()).Failure; f != nil {
			n.say("parked", "in orders.failed as %s, after attempt %d: %s\n", f.Reason, f.Attempts, f.Error)
		} else {
			n.say("charged", "and published order.charged %s\n", last.Payload)
		}
		last.Ack()
	}
	fmt.Fprintln(n.out, "Every order was handled, or parked with its reason. None was lost.")
	return nil
}

// Middleware reports the retries that the stack inside it decides on.
func (n *narrator) Middleware(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		out, err := next(msg)
		if d := router.Delivery(msg.Context()); err != nil && d.Verdict.Action == broker.Retry {
			n.say("retried", "attempt %d failed (%v), so the order waits %v in the broker", d.Attempt, err, d.Verdict.Delay)
		}
		return out, err
	}
}

// Claim notices the duplicates that the store turns away.
func (n *narrator) Claim(ctx context.Context, key store.Key, terms store.Terms) (store.Claim, error) {
	claim, err := n.Store.Claim(ctx, key, terms)
	if errors.Is(err, store.ErrDone) {
		n.skipped <- struct{}{}
	}
	return claim, err
}
