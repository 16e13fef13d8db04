package amqpx

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
	"github.com/backstop/backstop/store"
)

// threeQuickAttempts is the retry policy of most tests.
var threeQuickAttempts = middleware.Retry{MaxAttempts: 3, Initial: 10 * time.Millisecond}

// attempt is one call of a handler.
type attempt struct {
	broker.Delivery
	body string
}

// service is a router with one route.
type service struct {
	router   *router.Router
	attempts chan attempt
	stop     func()
}

// serve runs handle behind the usual middleware until stop or the test's end.
func serve(t *testing.T, b *Broker, queue string, retry middleware.Retry, handle func(attempt) error) service {
	t.Helper()
	r := router.New(router.Config{Logger: quietLogger(t)})
	s := service{router: r, attempts: make(chan attempt, 10_000)}
	r.Use(middleware.Poison{}, retry, middleware.Idempotency{Store: new(store.Memory)})
	r.Add(router.Route{Subscriber: b, Topic: queue, Workers: 64, Handler: router.Raw(func(m *message.Message) ([]*message.Message, error) {
		a := attempt{router.Delivery(m.Context()), string(m.Payload)}
		s.attempts <- a
		return nil, handle(a)
	})})
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() { result <- r.Run(ctx) }()
	select {
	case <-r.Running():
	case err := <-result:
		cancel()
		t.Fatal(err)
	}
	s.stop = sync.OnceFunc(func() {
		cancel()
		must(t, <-result)
	})
	t.Cleanup(s.stop)
	return s
}

func succeed(attempt) error { return nil }
