package wire

import (
	"cmp"
	"strings"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/plan"
)

// The headers with which Spring AMQP and Watermill's PoisonQueue park a message.
const (
	springError      = "x-exception-message"
	springTrace      = "x-exception-stacktrace"
	springRoutingKey = "x-original-routingKey"

	poisonError   = "reason_poisoned"
	poisonTopic   = "topic_poisoned"
	poisonHandler = "handler_poisoned"
)

// FailureOf reads why a message was parked, whether by Backstop, the broker,
// Spring AMQP or Watermill. It returns nil for one that never was. Any value may
// be the text that stands for it in metadata.
func FailureOf(headers map[string]any) *broker.Failure {
	if reason := Text(headers[FailureReason]); reason != "" {
		return &broker.Failure{
			Reason:     broker.Reason(reason),
			Error:      Text(headers[FailureError]),
			Queue:      cmp.Or(Text(headers[FailureQueue]), Text(headers[OriginalQueue])),
			Route:      Text(headers[FailureRoute]),
			Exchange:   Text(headers[OriginalExchange]),
			RoutingKey: Text(headers[OriginalRoutingKey]),
			Attempts:   Count(headers[FailureAttempts]),
			FirstAt:    timeOf(headers[FailureFirstAt]),
			At:         timeOf(headers[FailureAt]),
		}
	}
	f := deathOf(headers)
	// A library that parks by publishing does so after any death that the message
	// carries, and knows more.
	if headers[springError] != nil || headers[springTrace] != nil {
		f = cmp.Or(f, &broker.Failure{})
		firstLine, _, _ := strings.Cut(Text(headers[springTrace]), "\n")
		f.Error = cmp.Or(Text(headers[springError]), strings.TrimSpace(firstLine))
		if key, ok := headers[springRoutingKey]; ok {
			f.Exchange, f.RoutingKey = Text(headers[OriginalExchange]), Text(key)
		}
	}
	if text, ok := headers[poisonError]; ok {
		f = cmp.Or(f, &broker.Failure{})
		f.Error, f.Route = Text(text), Text(headers[poisonHandler])
		f.Queue = cmp.Or(Text(headers[poisonTopic]), f.Queue)
	}
	return f
}

// deathOf reads the broker's most recent dead-lettering of the message, other
// than the end of one of our waits.
func deathOf(headers map[string]any) *broker.Failure {
	hop := Text(headers[plan.HopHeader])
	for _, name := range [...]string{Death, OriginalDeath} {
		value := headers[name]
		if value == nil {
			continue
		}
		deaths, ok := restoreArray(value)
		if !ok {
			return unreadableDeath(headers, name, value)
		}
		for _, item := range deaths {
			death, ok := item.(map[string]any)
			if !ok {
				return unreadableDeath(headers, name, value)
			}
			f := readDeath(death)
			if name == OriginalDeath {
				return f
			}
			if hop != "" && f.Reason == "expired" && strings.HasSuffix(f.Queue, "."+hop) {
				continue
			}
			addHistory(f, headers, hop)
			return f
		}
	}
	return nil
}

func readDeath(death map[string]any) *broker.Failure {
	f := &broker.Failure{
		Reason:   broker.Reason(Text(death["reason"])),
		Queue:    Text(death["queue"]),
		Exchange: Text(death["exchange"]),
		At:       timeOf(death["time"]),
	}
	if keys, _ := restoreArray(death["routing-keys"]); len(keys) > 0 {
		f.RoutingKey = Text(keys[0])
	}
	if f.Reason == "rejected" {
		f.Attempts = max(1, Count(death["count"]))
	}
	return f
}

// addHistory corrects the death of one of our copies, which the broker saw only
// on its way through the private exchanges.
func addHistory(f *broker.Failure, headers map[string]any, hop string) {
	queue := Text(headers[OriginalQueue])
	if queue == "" || f.Queue != queue && hop != plan.HopSuspect && hop != plan.HopAlone {
		return
	}
	f.Queue = queue
	f.Exchange, f.RoutingKey = Text(headers[OriginalExchange]), Text(headers[OriginalRoutingKey])
	f.Attempts = min(f.Attempts, 1) + Count(headers[plan.DefaultRetryHeader])
	f.FirstAt = timeOf(headers[FailureFirstAt])
}

// unreadableDeath is for a header that some client has flattened to text.
func unreadableDeath(headers map[string]any, name string, value any) *broker.Failure {
	summary := func(field string) string {
		return cmp.Or(Text(headers["x-last-death-"+field]), Text(headers["x-first-death-"+field]))
	}
	return &broker.Failure{
		Reason:   broker.Reason(summary("reason")),
		Queue:    summary("queue"),
		Exchange: summary("exchange"),
		Error:    CutError(name + " is not in the broker's format: " + Display(value)),
	}
}

func restoreArray(value any) ([]any, bool) {
	if text := Text(value); text != "" {
		value = restore(text, kindArray)
	}
	items, ok := value.([]any)
	return items, ok
}

func timeOf(value any) time.Time {
	if t, ok := value.(time.Time); ok {
		return t.UTC()
	}
	t, _ := parseTimestamp(Display(value))
	return t
}
