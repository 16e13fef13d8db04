// Middleware stacks three kinds of middleware on one route: one written here,
// one of Watermill's stock ones, and Backstop's own.
//
//	go run ./examples/middleware
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	stock "github.com/ThreeDotsLabs/watermill/message/router/middleware"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/memory"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
)

// requireHeader is a middleware of one's own: any value with this one method.
// Like a handler, it decides a message's fate by the error that it returns.
type requireHeader struct{ name string }

func (r requireHeader) Middleware(next message.HandlerFunc) message.HandlerFunc {
	return func(msg *message.Message) ([]*message.Message, error) {
		if msg.Metadata.Get(r.name) == "" {
			return nil, router.Permanent(fmt.Errorf("no %s header", r.name))
		}
		return next(msg)
	}
}

var errSubscribed = errors.New("already subscribed")

func subscribe(_ context.Context, address string) error {
	if address == "bob@example.com" {
		fmt.Println(address, "is on the list already")
		return errSubscribed
	}
	fmt.Println(address, "joins the list")
	return nil
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	b := memory.New(broker.Topology{Queues: []broker.Queue{{Name: "signups"}}})
	defer b.Close()

	r := router.New(router.Config{Logger: slog.New(slog.DiscardHandler)})
	r.Use( // outermost first
		middleware.Poison{},
		middleware.Retry{MaxAttempts: 3, Initial: time.Second},
		requireHeader{"tenant"},
		stock.NewIgnoreErrors([]error{errSubscribed}), // so Bob is neither retried nor parked
	)
	r.Add(router.Route{Name: "subscribe", Subscriber: b, Topic: "signups", Workers: 1, Handler: router.Consume(subscribe)})

	err := b.Publish("signups", signup("ada@example.com", "acme"), signup("bob@example.com", "acme"), signup("eve@example.com", ""))
	if err != nil {
		return err
	}

	// The program ends with the first message that is parked.
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	parked, err := b.Subscribe(ctx, "signups.failed")
	if err != nil {
		return err
	}
	go func() {
		for msg := range parked {
			failure := router.Delivery(msg.Context()).Failure
			fmt.Printf("%s is parked as %s: %s\n", msg.UUID, failure.Reason, failure.Error)
			msg.Ack()
			stop()
		}
	}()
	return r.Run(ctx)
}

func signup(address, tenant string) *message.Message {
	msg := message.NewMessage(address, fmt.Appendf(nil, "%q", address))
	msg.Metadata.Set("tenant", tenant)
	return msg
}
