package brokertest

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/backstop/backstop/broker"
)

// WantHandled waits until all is quiet, and fails the test unless these are the
// IDs of the messages that were acked, in any order and however often. A duplicate
// that the idempotency middleware skips is acked too: to show that it had no
// effect, use [Harness.WantPublished].
func (h *Harness) WantHandled(ids ...string) {
	h.t.Helper()
	got := idsOf(h.find(func(e Event) bool { return e.Outcome == Handled }))
	h.compare("handled", slices.Compact(got), slices.Compact(slices.Sorted(slices.Values(ids))))
}

// WantParked waits until all is quiet, and fails the test unless these are the
// IDs of the messages that the service parked for the reason, in any order. An
// empty reason stands for any.
func (h *Harness) WantParked(reason broker.Reason, ids ...string) {
	h.t.Helper()
	got := idsOf(h.find(func(e Event) bool { return e.Outcome == Parked && (reason == "" || e.Verdict.Reason == reason) }))
	what := "parked"
	if reason != "" {
		what += " as " + string(reason)
	}
	h.compare(what, got, slices.Sorted(slices.Values(ids)))
}

// WantRetried waits until all is quiet, and fails the test unless the message was
// retried so many times. It counts the retries that go through the broker, which
// leaves out immediate ones and those of an ordered route.
func (h *Harness) WantRetried(id string, times int) {
	h.t.Helper()
	events := h.find(func(e Event) bool { return e.ID == id })
	if len(events) == 0 {
		h.t.Errorf("retries of %q: there was no such message\n%s", id, h.story())
		return
	}
	if got := len(slices.DeleteFunc(events, func(e Event) bool { return e.Outcome != Retried })); got != times {
		h.t.Errorf("retries of %q: got %d, want %d\n%s", id, got, times, h.story(id))
	}
}

// WantPublished waits until all is quiet, and fails the test unless these are the
// bodies that the service published with the routing key, in any order and each
// as often as it is listed. JSON bodies may differ in spacing and in the order of
// their fields.
func (h *Harness) WantPublished(key string, bodies ...string) {
	h.t.Helper()
	var got []string
	for _, e := range h.find(func(e Event) bool { return e.Outcome == Published && e.Message.RoutingKey == key }) {
		got = append(got, string(e.Message.Body))
	}
	if missing, extra := difference(got, bodies, sameBody); len(missing)+len(extra) > 0 {
		h.t.Errorf("published with key %q: %s\n%s", key, describe(missing, extra), h.story())
	}
}

func (h *Harness) find(match func(Event) bool) []Event {
	h.t.Helper()
	return slices.DeleteFunc(h.Events(), func(e Event) bool { return !match(e) })
}

func idsOf(events []Event) []string {
	ids := make([]string, len(events))
	for i, e := range events {
		ids[i] = e.ID
	}
	slices.Sort(ids)
	return ids
}

func (h *Harness) compare(what string, got, want []string) {
	h.t.Helper()
	if missing, extra := difference(got, want, func(a, b string) bool { return a == b }); len(missing)+len(extra) > 0 {
		h.t.Errorf("%s: %s\n%s", what, describe(missing, extra), h.story(slices.Concat(missing, extra)...))
	}
}

// difference pairs off the items of two lists, and returns those left over.
func difference(got, want []string, same func(a, b string) bool) (missing, extra []string) {
	extra = slices.Clone(got)
	for _, item := range want {
		i := slices.Index(extra, item)
		if i < 0 {
			i = slices.IndexFunc(extra, func(other string) bool { return same(item, other) })
		}
		if i < 0 {
			missing = append(missing, item)
		} else {
			extra = slices.Delete(extra, i, i+1)
		}
	}
	return missing, extra
}

func describe(missing, extra []string) string {
	var parts []string
	if len(missing) > 0 {
		parts = append(parts, "missing "+list(missing))
	}
	if len(extra) > 0 {
		parts = append(parts, "unexpected "+list(extra))
	}
	return strings.Join(parts, "; ")
}

func list(items []string) string {
	const most = 10
	var quoted []string
	for _, item := range items[:min(len(items), most)] {
		quoted = append(quoted, excerpt(item))
	}
	if len(items) > most {
		quoted = append(quoted, fmt.Sprintf("and %d more", len(items)-most))
	}
	return strings.Join(quoted, ", ")
}

func sameBody(a, b string) bool {
	return json.Valid([]byte(a)) && json.Valid([]byte(b)) && reflect.DeepEqual(decode(a), decode(b))
}

// decode keeps numbers as text, since a float64 would make two long IDs equal.
func decode(valid string) (value any) {
	decoder := json.NewDecoder(strings.NewReader(valid))
	decoder.UseNumber()
	_ = decoder.Decode(&value)
	return value
}
