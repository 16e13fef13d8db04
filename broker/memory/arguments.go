package memory

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/wire"
)

// RabbitMQ 4's defaults.
const (
	defaultDeliveryLimit   = 20
	defaultConsumerTimeout = 30 * time.Minute
)

const (
	unlimited = math.MaxInt64
	forever   = time.Duration(math.MaxInt64)

	dropHead         = "drop-head"
	rejectPublish    = "reject-publish"
	rejectPublishDLX = "reject-publish-dlx"
)

// settings are what a queue's arguments ask for.
type settings struct {
	quorum, singleActive bool
	ttl, consumerTimeout time.Duration
	maxLength, maxBytes  int64
	overflow             string
	deliveryLimit        int64
	maxPriority          uint8

	// The empty string is a valid exchange and a valid key.
	hasDeadExchange, hasDeadKey bool
	deadExchange, deadKey       string
	// atLeastOnce keeps a dead letter until a queue has taken it.
	atLeastOnce bool
}

func settingsOf(arguments map[string]any) settings {
	number := func(name string, fallback int64) int64 {
		if value, ok := arguments[name]; ok {
			return wire.Int(value)
		}
		return fallback
	}
	duration := func(name string, fallback time.Duration) time.Duration {
		if value, ok := arguments[name]; ok {
			return time.Duration(min(wire.Int(value), forever.Milliseconds())) * time.Millisecond
		}
		return fallback
	}
	s := settings{
		quorum:          wire.Text(arguments["x-queue-type"]) == string(broker.Quorum),
		singleActive:    arguments["x-single-active-consumer"] == true,
		ttl:             duration("x-message-ttl", forever),
		consumerTimeout: duration("x-consumer-timeout", defaultConsumerTimeout),
		maxLength:       number("x-max-length", unlimited),
		maxBytes:        number("x-max-length-bytes", unlimited),
		overflow:        cmp.Or(wire.Text(arguments["x-overflow"]), dropHead),
		deliveryLimit:   unlimited,
	}
	s.deadExchange, s.hasDeadExchange = arguments["x-dead-letter-exchange"].(string)
	s.deadKey, s.hasDeadKey = arguments["x-dead-letter-routing-key"].(string)
	if !s.quorum {
		s.maxPriority = uint8(min(number("x-max-priority", 0), math.MaxUint8))
		return s
	}
	if limit := number("x-delivery-limit", defaultDeliveryLimit); limit >= 0 {
		s.deliveryLimit = limit
	}
	s.atLeastOnce = wire.Text(arguments["x-dead-letter-strategy"]) == "at-least-once" && s.overflow == rejectPublish
	return s
}

// compareArguments refuses a second declaration that differs in an argument
// which RabbitMQ compares. Numbers of different widths are equal.
func compareArguments(queue string, have, want map[string]any) error {
	for _, name := range [...]string{
		"x-queue-type", "x-expires", "x-message-ttl", "x-dead-letter-exchange", "x-dead-letter-routing-key",
		"x-dead-letter-strategy", "x-max-length", "x-max-length-bytes", "x-max-priority", "x-overflow",
		"x-queue-mode", "x-single-active-consumer", "x-delivery-limit",
	} {
		if is, asked := describe(have, name), describe(want, name); is != asked {
			return fmt.Errorf("queue %q %w: %s is %s, not %s", queue, broker.ErrMismatch, name, is, asked)
		}
	}
	return nil
}

func describe(arguments map[string]any, name string) string {
	value, ok := arguments[name]
	if !ok {
		return "unset"
	}
	return fmt.Sprintf("%q", wire.Display(value))
}
