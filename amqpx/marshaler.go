package amqpx

import (
	"maps"
	"slices"
	"strings"

	stock "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/engine"
	"github.com/backstop/backstop/internal/wire"
)

// Marshaler is Backstop's wire format, for watermill-amqp's own publishers and
// subscribers. It reads and writes what their default one does. It also reads
// headers of any type and the IDs of other stacks, and a message that it has read
// is written again with its properties and its headers' types.
type Marshaler struct{}

var _ stock.Marshaler = Marshaler{}

// Marshal returns msg as a persistent message, or an error that wraps
// [broker.ErrInvalid] if it is past a limit.
func (Marshaler) Marshal(msg *message.Message) (amqp.Publishing, error) {
	e, err := wire.FromMessage(msg)
	if err == nil {
		err = wire.Check(&e, wire.DefaultFrameMax)
	}
	if err != nil {
		return amqp.Publishing{}, err
	}
	return toPublishing(&e), nil
}

// Unmarshal never fails.
func (Marshaler) Unmarshal(d amqp.Delivery) (*message.Message, error) {
	return wire.ToMessage(fromDelivery(&d)), nil
}

// adapted is a user's marshaler, as the engine needs it.
type adapted struct {
	marshaler    stock.Marshaler
	retryHeaders []string
}

func adapt(m stock.Marshaler, t broker.Topology) engine.Marshaler {
	if _, ours := m.(Marshaler); ours || m == nil {
		return nil
	}
	a := adapted{marshaler: m}
	for _, q := range t.Queues {
		a.retryHeaders = append(a.retryHeaders, q.RetryHeader)
	}
	return a
}

func (a adapted) Marshal(msg *message.Message) (broker.Envelope, error) {
	p, err := a.marshaler.Marshal(msg)
	return fromPublishing(&p), err
}

// Unmarshal gives a marshaler that fails a second chance, with the bookkeeping
// headers as text. watermill-amqp's default one takes nothing but strings, and
// would otherwise have every message parked at its first retry.
func (a adapted) Unmarshal(e broker.Envelope) (*message.Message, error) {
	e.Headers = maps.Clone(e.Headers) // The marshaler may change them.
	msg, err := a.marshaler.Unmarshal(toDelivery(&e))
	if err == nil {
		return msg, nil
	}
	changed, texts := false, wire.ToMessage(e).Metadata
	for name, value := range e.Headers {
		if _, text := value.(string); !text && (strings.HasPrefix(name, "x-") || slices.Contains(a.retryHeaders, name)) {
			e.Headers[name], changed = texts[name], true
		}
	}
	if !changed {
		return nil, err
	}
	return a.marshaler.Unmarshal(toDelivery(&e))
}
