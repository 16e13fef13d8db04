package router

import (
	"context"

	"github.com/backstop/backstop/broker"
)

// Delivery returns what is known of the message that a handler was called for:
// its ID, attempt, metadata, original routing key and idempotency key. Outside a
// handler it returns the zero value.
func Delivery(ctx context.Context) broker.Delivery {
	if d := broker.DeliveryFrom(ctx); d != nil {
		return *d
	}
	return broker.Delivery{}
}
