package router

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/routing"
)

// Case is one branch of a [Dispatch]. It takes the messages that meet all of its
// conditions, so one with none takes every message.
type Case struct {
	// Key is a pattern for the producer's routing key, in which * stands for one
	// word and # for any number.
	Key string
	// Type is the message's type property.
	Type string
	// Headers must all be there, with these values.
	Headers map[string]string

	Handler Handler
	// Codec and PublishTopic default to the route's.
	Codec        Codec
	PublishTopic string
}

// Dispatch makes a handler that passes each message to the first case that takes
// it. A message that none takes is parked.
func Dispatch(cases ...Case) Handler {
	cases = slices.Clone(cases)
	return Handler{bind: func(b binding) (handleFunc, []error) {
		var errs []error
		if len(cases) == 0 {
			errs = append(errs, errors.New("its Dispatch has no cases"))
		}
		handlers, bindings := make([]handleFunc, len(cases)), make([]binding, len(cases))
		for i, c := range cases {
			bindings[i] = binding{b.runner, b.codec, cmp.Or(c.PublishTopic, b.topic)}
			if c.Codec != nil {
				bindings[i].codec = c.Codec
			}
			var mistakes []error
			handlers[i], mistakes = c.Handler.bindTo(bindings[i])
			if c.Handler.batch > 0 {
				mistakes = append(mistakes, errors.New("a Batch needs a route of its own"))
			}
			if j := slices.IndexFunc(cases[:i], c.hiddenBy); j >= 0 {
				mistakes = append(mistakes, fmt.Errorf("case %d takes all of its messages: put the narrower one first", j+1))
			}
			for _, err := range mistakes {
				errs = append(errs, fmt.Errorf("case %d: %w", i+1, err))
			}
		}
		return func(call *call, m *message.Message) error {
			key := call.record.RoutingKey
			for i := range cases {
				if cases[i].takes(key, m.Metadata) {
					call.binding = &bindings[i]
					return handlers[i](call, m)
				}
			}
			return Permanent(fmt.Errorf("no case takes routing key %q with type %q", key, m.Metadata[broker.TypeKey]))
		}, errs
	}}
}

func (c *Case) takes(key string, metadata message.Metadata) bool {
	return (c.Key == "" || routing.Match(c.Key, key)) &&
		(c.Type == "" || c.Type == metadata[broker.TypeKey]) && contains(metadata, c.Headers)
}

func (c Case) hiddenBy(earlier Case) bool {
	literal := c.Key != "" && !strings.ContainsAny(c.Key, "*#")
	return (earlier.Key == "" || earlier.Key == "#" || earlier.Key == c.Key || literal && routing.Match(earlier.Key, c.Key)) &&
		(earlier.Type == "" || earlier.Type == c.Type) && contains(c.Headers, earlier.Headers)
}

func contains(all, some map[string]string) bool {
	for name, want := range some {
		if value, ok := all[name]; !ok || value != want {
			return false
		}
	}
	return true
}
