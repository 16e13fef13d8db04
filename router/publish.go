package router

import (
	"context"
	"errors"
	"strconv"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/google/uuid"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/wait"
)

// The sources of follow-ups, whose IDs must not collide.
const (
	fromHandler    = "backstop.handler"
	fromMiddleware = "backstop.middleware"
)

// followUpID is stored data, as consumers remember the IDs that they have seen.
func followUpID(source, key, topic string, position int) string {
	if key == "" {
		return uuid.NewString()
	}
	name := source + ":" + strconv.Itoa(position) + ":" + strconv.Itoa(len(topic)) + ":" + topic + ":" + key
	return uuid.NewSHA1(uuid.NameSpaceOID, []byte(name)).String()
}

// publish sends the follow-ups in order, those in a row for one topic together.
func (c *call) publish(source string, followUps []followUp) error {
	var run []*message.Message
	for i, f := range followUps {
		if f.message.UUID == "" {
			f.message.UUID = followUpID(source, c.record.IdempotencyKey, f.topic, i)
		}
		run = append(run, f.message)
		if i+1 == len(followUps) || followUps[i+1].topic != f.topic {
			if err := c.binding.insist(c.Context, f.topic, run); err != nil {
				return err
			}
			run = nil
		}
	}
	return nil
}

// insist publishes until it succeeds. The handler's effect has happened, and
// another attempt would repeat it, so only the end of the drain cuts this short.
func (r *runner) insist(values context.Context, topic string, messages []*message.Message) error {
	const what = "holding messages whose follow-ups cannot be published"
	ctx := detached{r.abandoned, values}
	for failures := 1; ; failures++ {
		for _, m := range messages {
			m.SetContext(ctx)
		}
		err := r.publisher.Publish(topic, messages...)
		var final interface{ Final() bool }
		switch {
		case err == nil:
			return nil
		case errors.Is(err, broker.ErrInvalid):
			return Permanent(err)
		case errors.As(err, &final) && final.Final():
			return err
		case failures == 1:
			defer r.troubles.Join(what, err)()
		default:
			r.troubles.Set(what, err)
		}
		if !wait.Backoff(ctx, failures) {
			return Postpone(0, err)
		}
	}
}

// detached has the values of one context and the end of another.
type detached struct {
	context.Context
	values context.Context
}

func (d detached) Value(key any) any {
	// Package context finds a parent's cancellation through Value.
	if v := d.Context.Value(key); v != nil {
		return v
	}
	return d.values.Value(key)
}
