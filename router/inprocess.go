package router

import (
	"context"
	"fmt"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/wait"
)

// leastPause keeps a message that spends no attempts from spinning.
const leastPause = 100 * time.Millisecond

// admitAll serves a route whose messages wait in process. Each has a goroutine, of
// which the prefetch bounds the number, and takes a worker's slot only to run.
func (r *runner) admitAll() {
	slots := make(chan struct{}, r.concurrency())
	lines := lines{last: map[string]chan struct{}{}}
	for received := range r.consumer.Deliveries() {
		key, err := r.keyOf(received)
		if err != nil {
			// It fails in the core, so that middleware gets to park it.
			m := received.Message()
			m.SetContext(context.WithValue(m.Context(), keyErrorKey{}, undecodable(fmt.Errorf("OrderBy: %w", err))))
		}
		turn, leave := lines.join(key)
		r.busy.Go(func() {
			defer leave()
			// Even a message that will not run keeps its place until those ahead are done.
			<-turn
			r.seeThrough(received, slots)
		})
	}
}

// keyErrorKey finds, in a message's context, the panic of its OrderBy.
type keyErrorKey struct{}

func (r *runner) keyOf(received broker.Received) (key string, err error) {
	defer catch(&err)
	if r.OrderBy != nil {
		key = r.OrderBy(received.Message())
	}
	return key, nil
}

// seeThrough makes attempts, and waits between them, until one settles the message.
func (r *runner) seeThrough(received broker.Received, slots chan struct{}) {
	m := received.Message()
	d := broker.DeliveryFrom(m.Context())
	ctx, cancel := wait.Either(m.Context(), r.draining)
	defer cancel()
	for {
		res := r.attemptInSlot(ctx, received, slots)
		v := d.Verdict
		if res != failed || v.Action == broker.Park && d.CanPark {
			settle(received, res)
			return
		}
		delay := max(v.Delay, leastPause)
		if v.Action == broker.Retry {
			delay = v.Delay
			d.Attempt++
		}
		if !wait.Sleep(ctx, delay) {
			settle(received, interrupted)
			return
		}
		waited := v.Action == broker.Retry || v.Action == broker.Postpone
		if !waited && r.OrderBy == nil {
			settle(received, failed)
			return
		}
		if nacked(m) {
			// A message stays nacked for good, and the next attempt may succeed.
			received = renewed{received, m.CopyWithContext()}
			m = received.Message()
		}
	}
}

// renewed is a delivery with a fresh message.
type renewed struct {
	broker.Received
	message *message.Message
}

func (r renewed) Message() *message.Message { return r.message }

func (r *runner) attemptInSlot(ctx context.Context, received broker.Received, slots chan struct{}) result {
	select {
	case slots <- struct{}{}:
		defer func() { <-slots }()
	case <-ctx.Done():
		return interrupted
	}
	leave, ok := r.valve.admit(ctx)
	if !ok {
		return interrupted
	}
	defer leave()
	return r.attempt(received)
}
