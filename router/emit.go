package router

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/plan"
	"github.com/backstop/backstop/internal/wire"
)

// call is a handler's context. It collects the follow-up messages.
type call struct {
	context.Context
	binding *binding
	record  *broker.Delivery

	mu        sync.Mutex
	over      bool
	followUps []followUp
}

type followUp struct {
	topic   string
	message *message.Message
}

type callKey struct{}

func (c *call) Value(key any) any {
	if key == (callKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// Emit adds a follow-up message to those of the handler that was given ctx. They
// go to the route's Publisher once the handler has returned nil, and not at all
// if it fails. An empty topic means the route's PublishTopic.
//
// The value is encoded by the handler's codec, unless it is a *message.Message.
// A follow-up's ID is the same on every attempt, so that consumers can drop
// repeats. Errors are [Permanent].
func Emit[T any](ctx context.Context, topic string, value T) error {
	c, ok := ctx.Value(callKey{}).(*call)
	if !ok {
		return Permanent(errors.New("router.Emit needs a handler's context, or in a batch an item's"))
	}
	if m, ok := any(value).(*message.Message); ok {
		return c.add(topic, c.adopt(m))
	}
	body, err := c.binding.codec.Encode(value)
	if err != nil {
		return Permanent(fmt.Errorf("encode %T: %w", value, err))
	}
	m := message.NewMessage("", body)
	m.Metadata[broker.ContentTypeKey] = c.binding.codec.ContentType()
	return c.add(topic, m)
}

// adopt copies a message of the handler's, which may be its input.
func (c *call) adopt(m *message.Message) *message.Message {
	if m == nil {
		return nil
	}
	m = m.Copy()
	if m.UUID == c.record.ID {
		m.UUID = ""
	}
	maps.DeleteFunc(m.Metadata, func(name, _ string) bool { return wire.Bookkeeping(name, plan.DefaultRetryHeader) })
	return m
}

func (c *call) addAll(messages []*message.Message) error {
	for _, m := range messages {
		if err := c.add("", c.adopt(m)); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) add(topic string, m *message.Message) error {
	topic = cmp.Or(topic, c.binding.topic)
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case m == nil:
		return Permanent(errors.New("a follow-up message is nil"))
	case c.binding.publisher == nil || topic == "":
		return Permanent(errors.New("a follow-up message has nowhere to go: set the route's Publisher and PublishTopic"))
	case c.over:
		return Permanent(errors.New("router.Emit was called after its handler had returned"))
	}
	c.followUps = append(c.followUps, followUp{topic, m})
	return nil
}

func (c *call) end() []followUp {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.over = true
	return c.followUps
}
