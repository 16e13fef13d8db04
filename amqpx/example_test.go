package amqpx_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/ThreeDotsLabs/watermill"
	stock "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/backstop/backstop/amqpx"
	"github.com/backstop/backstop/broker"
)

func ExampleDial() {
	b, err := amqpx.Dial(context.Background(), amqpx.Config{
		URL: os.Getenv("AMQP_URL"),
		Topology: broker.Topology{
			Exchanges: []broker.Exchange{{Name: "orders"}},
			Queues: []broker.Queue{{
				Name:     "orders.process",
				Bindings: []broker.Binding{{Exchange: "orders", Key: "order.created.#"}},
			}},
		},
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer b.Close()

	order := message.NewMessage("A-1", []byte(`{"amount_cents":1200}`))
	if err := b.Exchange("orders").Publish("order.created.eu", order); err != nil {
		log.Print(err)
	}
}

func ExampleStockConfig() {
	subscriber, err := stock.NewSubscriber(amqpx.StockConfig(os.Getenv("AMQP_URL"), ""), watermill.NopLogger{})
	if err != nil {
		log.Print(err)
		return
	}
	defer subscriber.Close()

	parked, err := subscriber.Subscribe(context.Background(), "orders.failed")
	if err != nil {
		log.Print(err)
		return
	}
	for msg := range parked {
		fmt.Println(msg.UUID, msg.Metadata.Get("x-failure-error"))
		msg.Ack()
	}
}

func ExampleMarshaler() {
	msg, _ := amqpx.Marshaler{}.Unmarshal(amqp.Delivery{MessageId: "A-1", Headers: amqp.Table{"x-retry": int32(1)}})
	fmt.Printf("%s %q\n", msg.UUID, msg.Metadata.Get("x-retry"))

	again, _ := amqpx.Marshaler{}.Marshal(msg)
	fmt.Printf("%T\n", again.Headers["x-retry"])
	// Output:
	// A-1 "1"
	// int32
}
