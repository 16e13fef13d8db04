// Package conformance holds the cases that every adapter must pass. Those about
// the broker itself go beneath the adapter, to show that the in-memory broker
// does what RabbitMQ does.
package conformance

import (
	"context"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/ThreeDotsLabs/watermill/message"
	"golang.org/x/sync/errgroup"

	"github.com/backstop/backstop/broker"
)

// Broker is the adapter under test.
type Broker interface {
	broker.Adapter
	message.Publisher
	Declare(ctx context.Context, topology broker.Topology) error
	Exchange(name string) message.Publisher
	Health() error
}

// atOnce is how many cases run together. They spend their time waiting, and
// t.Parallel would allow only one for each processor.
const atOnce = 8

// Run runs each case on a broker of its own, which it closes.
func Run(t *testing.T, open func(*testing.T) Broker, inBubble bool) {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for _, test := range slices.Concat(waitingCases, suspectCases, parkingCases, consumerCases, publishCases, routingCases, queueCases, deathCases) {
		run := func(t *testing.T) { test(newFixture(t, open(t))) }
		group.Go(func() error {
			t.Run(nameOf(test), func(t *testing.T) {
				if inBubble {
					synctest.Test(t, run)
				} else {
					run(t)
				}
			})
			return nil
		})
	}
	_ = group.Wait() // Cases report through t.
}

func nameOf(test func(*fixture)) string {
	name := runtime.FuncForPC(reflect.ValueOf(test).Pointer()).Name()
	return name[strings.LastIndex(name, ".")+1:]
}
