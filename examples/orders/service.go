package main

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
	"github.com/backstop/backstop/store"
)

// Order is what the shop sends.
type Order struct {
	ID          string `json:"id"`
	AmountCents int64  `json:"amount_cents"`
	Card        string `json:"card"`
}

// Charged is what this service announces.
type Charged struct {
	OrderID     string `json:"order_id"`
	AmountCents int64  `json:"amount_cents"`
}

// charge is all of the business logic. What it returns is published, a permanent
// error parks the order at once, and any other error is retried.
func charge(ctx context.Context, o Order) (Charged, error) {
	if o.ID == "" || o.AmountCents <= 0 {
		return Charged{}, router.Permanent(errors.New("an order needs an id and a positive amount_cents"))
	}
	if err := chargeCard(ctx, o.Card); err != nil {
		return Charged{}, err
	}
	return Charged{OrderID: o.ID, AmountCents: o.AmountCents}, nil
}

var topology = broker.Topology{
	Exchanges: []broker.Exchange{{Name: "orders", Kind: broker.Topic}},
	Queues: []broker.Queue{
		{
			Name:       "orders.process",
			Bindings:   []broker.Binding{{Exchange: "orders", Key: "order.created.#"}},
			DeadLetter: broker.DeadLetter{Exchange: "orders.dlx", Key: "failed", Queue: "orders.failed"},
		},
		{
			// An event that reaches no queue is an error, so this one stands in for
			// the services that would listen.
			Name:     "orders.charged",
			Bindings: []broker.Binding{{Exchange: "orders", Key: "order.charged"}},
		},
	},
}

// bus is what the service needs of a broker, be it RabbitMQ or the one in memory.
type bus interface {
	message.Subscriber
	Exchange(name string) message.Publisher
}

type service struct {
	bus     bus
	store   store.Store
	workers int
	lease   time.Duration
}

func (s service) addTo(r *router.Router) {
	r.Use(
		middleware.Tracing{},
		middleware.Poison{},
		middleware.Retry{MaxAttempts: 3, Initial: time.Second, Multiplier: 2},
		middleware.Idempotency{Store: s.store, Lease: s.lease},
		middleware.Timeout{After: 30 * time.Second},
	)
	r.Add(router.Route{
		Name:         "charge",
		Subscriber:   s.bus,
		Topic:        "orders.process",
		Workers:      s.workers,
		Handler:      router.Transform(charge),
		Publisher:    s.bus.Exchange("orders"),
		PublishTopic: "order.charged",
	})
}
