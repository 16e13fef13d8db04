package router_test

import (
	"context"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/router"
)

// oneByOne is an adapter that costs next to nothing, so that what is measured is
// the router and the hand-over to its worker.
type oneByOne struct {
	message.Subscriber
	deliveries chan broker.Received
	acked      chan struct{}
	ctx        context.Context
	message    *message.Message
}

func (a *oneByOne) Consume(ctx context.Context, _ string, _ broker.ConsumeConfig) (broker.Consumer, error) {
	a.ctx = broker.WithDelivery(ctx, &broker.Delivery{ID: "A-1", Attempt: 1})
	return oneByOneConsumer{a}, nil
}

type oneByOneConsumer struct{ *oneByOne }

func (c oneByOneConsumer) Deliveries() <-chan broker.Received { return c.deliveries }
func (c oneByOneConsumer) Close(context.Context) error        { close(c.deliveries); return nil }
func (oneByOneConsumer) Fetch(int)                            {}
func (oneByOneConsumer) Health() error                        { return nil }

func (a *oneByOne) Message() *message.Message { return a.message }
func (a *oneByOne) Run(attempt func()) bool   { attempt(); return true }
func (a *oneByOne) Ack()                      { a.acked <- struct{}{} }
func (a *oneByOne) Nack()                     { panic("nacked") }
func (a *oneByOne) Return()                   { panic("returned") }

func BenchmarkRouter(b *testing.B) {
	for name, handler := range map[string]router.Handler{
		"raw":  router.Raw(func(*message.Message) ([]*message.Message, error) { return nil, nil }),
		"json": router.Consume(func(context.Context, Order) error { return nil }),
	} {
		b.Run(name, func(b *testing.B) {
			a := &oneByOne{deliveries: make(chan broker.Received), acked: make(chan struct{}), message: order("A-1", "ada")}
			r := router.New(router.Config{})
			r.Add(router.Route{Subscriber: a, Topic: "orders", Workers: 1, Handler: handler})
			ctx, stop := context.WithCancel(b.Context())
			result := make(chan error)
			go func() { result <- r.Run(ctx) }()
			<-r.Running()
			a.message.SetContext(a.ctx)
			b.ReportAllocs()
			for b.Loop() {
				a.deliveries <- a
				<-a.acked
			}
			stop()
			check(<-result)
		})
	}
}
