package management

import (
	"context"
	"math"
)

// Unlimited is the delivery limit of a queue that has none to speak of.
const Unlimited = math.MaxInt32

// defaultLimit holds from RabbitMQ 4 for a quorum queue that sets none.
const defaultLimit = 20

// DeliveryLimit returns how often the queue takes a message back before it
// drops or dead-letters it, or [Unlimited]. It allows for the queue's type and
// arguments, for policies, and for the broker's default.
func (c *Client) DeliveryLimit(ctx context.Context, queue string) (int, error) {
	q, err := c.Queue(ctx, queue)
	if err != nil {
		return 0, err
	}
	if q.Type != "quorum" {
		return Unlimited, nil
	}
	policies, err := c.Policies(ctx)
	if err != nil {
		return 0, err
	}
	major, err := c.Major(ctx)
	if err != nil {
		return 0, err
	}
	return DeliveryLimit(q, policies, major), nil
}

// DeliveryLimit is [Client.DeliveryLimit] for what has been read already.
func DeliveryLimit(q Queue, policies Policies, major int) int {
	if q.Type != "quorum" {
		return Unlimited
	}
	limit, set := int64(Unlimited), false
	lower := func(n int64, ok bool) {
		set = set || ok
		// A negative limit means none from RabbitMQ 4. Before, it drops at once.
		if ok && (n >= 0 || major < 4) {
			limit = min(limit, max(n, 0))
		}
	}
	lower(q.Arguments.Int("x-delivery-limit"))
	for _, p := range policies.For(q.Name, q.Type) {
		lower(p.Definition.Int("delivery-limit"))
	}
	if !set && major >= 4 {
		return defaultLimit
	}
	return int(limit)
}
