// Orders is a service that charges orders, and loses none of them.
//
//	go run ./examples/orders
//
// plays a short story on the in-memory broker and exits.
//
//	go run ./examples/orders -amqp amqp://localhost -redis redis://localhost
//
// is the same service on real servers, until SIGTERM. Publish orders such as
// {"id":"A-1","amount_cents":1200,"card":"ok"} to the exchange "orders" with the
// key "order.created", and give each a message ID so that duplicates are skipped.
//
// Start reading at service.go. The test cards are in gateway.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/backstop/backstop/amqpx"
	"github.com/backstop/backstop/broker/memory"
	"github.com/backstop/backstop/router"
	"github.com/backstop/backstop/store"
	"github.com/backstop/backstop/store/redisstore"
)

type options struct {
	amqp, redis, metrics string
	workers              int
	lease                time.Duration
}

func main() {
	var o options
	flag.StringVar(&o.amqp, "amqp", "", "RabbitMQ's `URL`; without it, play a story in memory")
	flag.StringVar(&o.redis, "redis", "", "Redis's `URL`")
	flag.StringVar(&o.metrics, "metrics", "", "serve /metrics, /livez and /readyz at this `address`, such as localhost:9464")
	flag.IntVar(&o.workers, "workers", 64, "how many orders to charge at once")
	flag.DurationVar(&o.lease, "lease", 10*time.Second, "how long a dead process holds up the orders that it was charging")
	flag.Parse()
	slog.SetDefault(slog.New(slog.NewTextHandler(os.Stderr, nil)))

	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "orders:", err)
		os.Exit(2) // 1 is the crash card's
	}
}

func run(o options) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal does not wait for the drain

	switch {
	case flag.NArg() > 0:
		return errors.New("it takes only flags: see -help")
	case o.amqp != "" && o.redis != "":
		return serve(ctx, o)
	case o.amqp != "" || o.redis != "" || o.metrics != "":
		return errors.New("to run on real servers, give both -amqp and -redis")
	}
	b := memory.New(topology)
	defer b.Close()
	return tell(ctx, os.Stdout, service{bus: b, store: store.NewMemory(), workers: o.workers, lease: o.lease})
}

// serve returns once ctx has ended and the orders under way are finished.
func serve(ctx context.Context, o options) error {
	r := router.New(router.Config{})
	if o.metrics != "" {
		server, err := serveMetrics(o.metrics, r.HealthHandler())
		if err != nil {
			return err
		}
		defer server.Close()
	}

	redisOptions, err := redis.ParseURL(o.redis)
	if err != nil { // its text may hold the password
		return errors.New("-redis must look like redis://user:password@host:6379/0")
	}
	rdb := redis.NewClient(redisOptions)
	defer rdb.Close()

	b, err := amqpx.Dial(ctx, amqpx.Config{URL: o.amqp, Topology: topology})
	if err != nil {
		return err
	}
	defer b.Close()

	service{bus: b, store: redisstore.New(rdb), workers: o.workers, lease: o.lease}.addTo(r)
	go func() {
		<-r.Running()
		slog.Info("ready", "queue", "orders.process", "workers", o.workers)
	}()
	return r.Run(ctx)
}
