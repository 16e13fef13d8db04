package memory

import (
	"fmt"
	"slices"
	"strings"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/routing"
	"github.com/backstop/backstop/internal/wire"
)

type exchange struct {
	kind     broker.Kind
	bindings []binding
	// guessed is set while no declaration has given the kind.
	guessed bool
}

type binding struct {
	queue     *queue
	key       string
	arguments map[string]any
}

func (s *server) exchange(name string) (*exchange, error) {
	if e := s.exchanges[name]; e != nil {
		return e, nil
	}
	return nil, fmt.Errorf("exchange %q: %w", name, broker.ErrNotFound)
}

// route returns the queues that e reaches, each once.
func (s *server) route(e *broker.Envelope) ([]*queue, error) {
	var queues []*queue
	add := func(q *queue) {
		if q != nil && !slices.Contains(queues, q) {
			queues = append(queues, q)
		}
	}
	keys := routingKeys(e)
	if e.Exchange == "" {
		for _, key := range keys {
			add(s.queues[key])
		}
		return queues, nil
	}
	x, err := s.exchange(e.Exchange)
	if err != nil {
		return nil, err
	}
	for _, b := range x.bindings {
		if b.matches(x.kind, keys, e.Headers) {
			add(b.queue)
		}
	}
	return queues, nil
}

// routingKeys returns e's own key and those of its CC and BCC headers.
func routingKeys(e *broker.Envelope) []string {
	keys := []string{e.RoutingKey}
	for _, name := range [...]string{wire.CC, blindCopy} {
		more, _ := e.Headers[name].([]any)
		for _, key := range more {
			keys = append(keys, wire.Text(key))
		}
	}
	return keys
}

func (b binding) matches(kind broker.Kind, keys []string, headers map[string]any) bool {
	switch kind {
	case broker.Direct:
		return slices.Contains(keys, b.key)
	case broker.Topic:
		return slices.ContainsFunc(keys, func(key string) bool { return routing.Match(b.key, key) })
	case broker.Headers:
		return b.matchesHeaders(headers)
	}
	return true
}

func (b binding) matchesHeaders(headers map[string]any) bool {
	some, all := false, true
	for name, want := range b.arguments {
		if strings.HasPrefix(name, "x-") {
			continue
		}
		// A topology binds on text, which never equals a number.
		var equal bool
		switch have := headers[name].(type) {
		case string, []byte:
			equal = wire.Text(have) == want
		}
		some, all = some || equal, all && equal
	}
	if b.arguments["x-match"] == "any" {
		return some
	}
	return all
}
