package router

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/scope"
	"github.com/backstop/backstop/internal/wait"
	"github.com/backstop/backstop/internal/wire"
)

// plainConsumer makes a subscriber that is no adapter look like one. It stops
// fetching by not reading.
type plainConsumer struct {
	route *runner
	scope *scope.Scope
	// system is the name of the subscriber's package, such as "kafka".
	system     string
	deliveries chan broker.Received
	cancel     context.CancelFunc

	limit, unsettled atomic.Int64
	changed          chan struct{}

	mu sync.Mutex
	// acked has the ends of the contexts of the messages that were acked last.
	acked []<-chan struct{}
}

// ackGrace is how long a subscriber gets to pass the last acks on to its broker.
const ackGrace = time.Second

func subscribe(r *runner, s *scope.Scope) (broker.Consumer, error) {
	ctx, cancel := context.WithCancel(r.handling)
	messages, err := r.Subscriber.Subscribe(ctx, r.Topic)
	if err != nil {
		cancel()
		return nil, fmt.Errorf("subscribe to %q: %w", r.Topic, err)
	}
	c := &plainConsumer{route: r, scope: s, deliveries: make(chan broker.Received), cancel: cancel, changed: make(chan struct{}, 1)}
	c.system, _, _ = strings.Cut(strings.TrimPrefix(fmt.Sprintf("%T", r.Subscriber), "*"), ".")
	go c.read(ctx, messages)
	return c, nil
}

func (c *plainConsumer) read(ctx context.Context, messages <-chan *message.Message) {
	defer close(c.deliveries)
	for {
		source := messages
		if c.unsettled.Load() >= c.limit.Load() {
			source = nil
		}
		select {
		case m, ok := <-source:
			if !ok {
				return
			}
			c.deliveries <- c.receive(m)
		case <-c.changed:
		case <-ctx.Done():
			return
		}
	}
}

func (c *plainConsumer) receive(original *message.Message) *plainReceived {
	c.unsettled.Add(1)
	d := &broker.Delivery{
		ID: original.UUID, System: c.system, Queue: c.route.Topic, Route: c.route.Name, RoutingKey: c.route.Topic,
		Attempt: 1, CanWait: true, Failure: failureIn(original.Metadata, c.route.Topic),
	}
	ctx, cancel := wait.Either(original.Context(), c.route.handling)
	// The subscriber must hear no Ack but ours, and may still be reading its message.
	m := original.Copy()
	d.Metadata = m.Metadata
	m.SetContext(broker.WithDelivery(scope.With(ctx, c.scope), d))
	return &plainReceived{c, original, m, cancel}
}

func failureIn(metadata message.Metadata, topic string) *broker.Failure {
	headers := make(map[string]any, len(metadata))
	for name, value := range metadata {
		headers[name] = value
	}
	if f := wire.FailureOf(headers); f != nil && f.Queue != topic {
		return f
	}
	return nil
}

func (c *plainConsumer) Deliveries() <-chan broker.Received { return c.deliveries }
func (c *plainConsumer) Health() error                      { return nil }

func (c *plainConsumer) Fetch(n int) {
	c.limit.Store(int64(n))
	c.wake()
}

func (c *plainConsumer) wake() {
	select {
	case c.changed <- struct{}{}:
	default:
	}
}

// Close waits for the acks, which subscribers send after Ack has returned and give
// up when the subscription ends. They cancel a message's context once it is sent.
func (c *plainConsumer) Close(ctx context.Context) error {
	defer c.cancel()
	ctx, cancel := context.WithTimeout(ctx, ackGrace)
	defer cancel()
	c.mu.Lock()
	acked := c.acked
	c.mu.Unlock()
	for _, sent := range acked {
		select {
		case <-sent:
		case <-ctx.Done():
		}
	}
	return nil
}

func (c *plainConsumer) noteAck(original *message.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if sent := original.Context().Done(); sent != nil {
		c.acked = append(c.acked[max(len(c.acked)-c.route.Prefetch, 0):], sent)
	}
}

type plainReceived struct {
	consumer          *plainConsumer
	original, message *message.Message
	cancel            context.CancelFunc
}

func (r *plainReceived) Message() *message.Message { return r.message }
func (r *plainReceived) Nack()                     { r.settle(r.original.Nack) }
func (r *plainReceived) Return()                   { r.settle(r.original.Nack) }

func (r *plainReceived) Ack() {
	r.consumer.noteAck(r.original)
	r.settle(r.original.Ack)
}

func (r *plainReceived) Run(attempt func()) bool {
	attempt()
	return true
}

func (r *plainReceived) settle(answer func() bool) {
	answer()
	r.cancel()
	r.consumer.unsettled.Add(-1)
	r.consumer.wake()
}
