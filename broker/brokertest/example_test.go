package brokertest_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/brokertest"
)

func ExampleInMemory() {
	var t *testing.T // the test's own
	brokertest.InMemory(t, topology, func(_ *testing.T, h *brokertest.Harness) {
		h.Start(newService(h))
		h.Send("orders", "order.created", "A-1", `{"card":"flaky"}`)
		h.Send("orders", "order.created", "A-2", `{"card":"declined"}`)

		h.WantHandled("A-1")
		h.WantRetried("A-1", 2)
		h.WantParked(broker.Permanent, "A-2")
		h.WantPublished("order.charged", `{"order_id":"A-1"}`)
	})
}

func ExampleEvent() {
	fmt.Println(brokertest.Event{
		Outcome: brokertest.Retried, At: 1234567 * time.Millisecond, ID: "A-1", Queue: "orders.process",
		Verdict: broker.Verdict{Action: broker.Retry, Delay: 2 * time.Second},
	})
	// Output: 20m34.567s  "A-1" retried on "orders.process", to wait 2s
}
