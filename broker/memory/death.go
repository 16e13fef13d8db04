package memory

import (
	"maps"
	"slices"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/wire"
)

// deadLetter is a message on its way out of the queue that gave up on it.
type deadLetter struct {
	broker.Envelope
	// refusing are the queues that have yet to take it. It is nil until the
	// message has been routed.
	refusing []*queue
}

// bury sends a message that leaves q for the given reason to q's dead-letter
// exchange. Where that leads nowhere, only an at-least-once queue keeps it.
func (s *server) bury(q *queue, e broker.Envelope, reason string) {
	if !q.hasDeadExchange {
		return
	}
	e.Headers = withDeath(&e, q.name, reason, s.now)
	e.Exchange, e.Expiration = q.deadExchange, ""
	if q.hasDeadKey {
		e.RoutingKey = q.deadKey
		delete(e.Headers, wire.CC)
	}
	letter := &deadLetter{Envelope: e}
	if !q.atLeastOnce {
		s.forward(letter)
		return
	}
	if len(q.dead) == 0 {
		s.jammed = append(s.jammed, q)
	}
	q.dead = append(q.dead, letter)
}

// unjam forwards the dead letters that queues keep, and reports whether any moved.
func (s *server) unjam() bool {
	for i := 0; i < len(s.jammed); {
		q := s.jammed[i]
		if !s.forward(q.dead[0]) {
			i++
			continue
		}
		q.dead[0], q.dead = nil, q.dead[1:]
		if len(q.dead) == 0 {
			s.jammed = slices.Delete(s.jammed, i, i+1)
		}
		// The target may pass it to a consumer, and so have room for the next.
		return true
	}
	return len(s.changed) > 0
}

// forward reports whether the letter has reached every queue that it should.
func (s *server) forward(letter *deadLetter) bool {
	if letter.refusing == nil {
		queues, _ := s.route(&letter.Envelope)
		queues = slices.DeleteFunc(queues, func(q *queue) bool { return isCycle(letter.Headers, q.name) })
		if len(queues) == 0 {
			return false
		}
		letter.refusing = queues
	}
	// A queue that dead-letters what it refuses has dealt with the letter.
	letter.refusing = slices.DeleteFunc(s.offer(letter.refusing, letter.Envelope),
		func(q *queue) bool { return q.overflow == rejectPublishDLX })
	return len(letter.refusing) == 0
}

// isCycle reports whether a dead letter would return to a queue that it died in,
// with no consumer having rejected it since.
func isCycle(headers map[string]any, queue string) bool {
	deaths, _ := headers[wire.Death].([]any)
	for _, item := range deaths {
		death, _ := item.(map[string]any)
		if wire.Text(death["reason"]) == "rejected" {
			return false
		}
		if wire.Text(death["queue"]) == queue {
			return true
		}
	}
	return false
}

// withDeath returns e's headers with one more death in front of its history.
func withDeath(e *broker.Envelope, queue, reason string, now time.Time) map[string]any {
	var keys []any
	for _, key := range routingKeys(e) {
		keys = append(keys, key)
	}
	death := map[string]any{
		"count": int64(1), "reason": reason, "queue": queue,
		"time": wholeSeconds(now), "exchange": e.Exchange, "routing-keys": keys,
	}
	if e.Expiration != "" {
		death["original-expiration"] = e.Expiration
	}
	deaths := []any{death}
	earlier, _ := e.Headers[wire.Death].([]any)
	for _, item := range earlier {
		if old, _ := item.(map[string]any); wire.Text(old["queue"]) == queue && wire.Text(old["reason"]) == reason {
			death["count"] = wire.Int(old["count"]) + 1
		} else {
			deaths = append(deaths, item)
		}
	}

	headers := make(map[string]any, len(e.Headers)+7)
	maps.Copy(headers, e.Headers)
	headers[wire.Death] = deaths
	for _, field := range [...]string{"reason", "queue", "exchange"} {
		headers["x-last-death-"+field] = death[field]
		if len(earlier) == 0 {
			headers["x-first-death-"+field] = death[field]
		}
	}
	return headers
}
