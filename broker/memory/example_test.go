package memory_test

import (
	"context"
	"fmt"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/memory"
)

func Example() {
	b := memory.New(broker.Topology{
		Exchanges: []broker.Exchange{{Name: "orders"}},
		Queues: []broker.Queue{{
			Name: "orders.process", Bindings: []broker.Binding{{Exchange: "orders", Key: "order.created.#"}},
		}},
	})
	defer b.Close()

	if err := b.Exchange("orders").Publish("order.created.eu", message.NewMessage("A-1", []byte("{}"))); err != nil {
		panic(err)
	}
	messages, err := b.Subscribe(context.Background(), "orders.process")
	if err != nil {
		panic(err)
	}
	m := <-messages
	fmt.Println(m.UUID, broker.DeliveryFrom(m.Context()).RoutingKey)
	m.Ack()
	// Output: A-1 order.created.eu
}
