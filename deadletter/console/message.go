package console

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/backstop/backstop/deadletter"
	"github.com/backstop/backstop/internal/wire"
)

// How much of a body a page shows, in bytes.
const (
	mostText    = 128 << 10
	mostBinary  = 2 << 10
	mostPreview = 160
)

type body struct {
	Text string
	// Form is "JSON", "text" or "binary".
	Form string
	Cut  bool
}

func bodyOf(m deadletter.Message) body {
	text, ok := m.Text()
	if !ok {
		return body{hex.Dump(m.Body[:min(len(m.Body), mostBinary)]), "binary", len(m.Body) > mostBinary}
	}
	b := body{Text: text, Form: "text"}
	// Indenting grows with the square of the depth.
	if len(text) <= mostText && strings.Count(text, "[")+strings.Count(text, "{") <= 1000 {
		var indented bytes.Buffer
		if json.Indent(&indented, []byte(text), "", "  ") == nil {
			b = body{Text: indented.String(), Form: "JSON"}
		}
	}
	b.Cut, b.Text = len(b.Text) > mostText, cut(mostText, b.Text)
	return b
}

func preview(m deadletter.Message) string {
	if text, ok := m.Text(); ok {
		return strings.Clone(cut(mostPreview, text))
	}
	return size(len(m.Body)) + " of binary data"
}

// event is one line of a message's history.
type event struct {
	At          time.Time
	What, Where string
}

func history(m deadletter.Message) []event {
	f := m.Failure
	var events []event
	deaths, _ := m.Headers[wire.Death].([]any)
	for _, death := range slices.Backward(deaths) {
		if d, ok := death.(map[string]any); ok {
			at, _ := d["time"].(time.Time)
			what := fmt.Sprintf("Dead-lettered by the broker (%s), %s", wire.Text(d["reason"]), count(wire.Count(d["count"]), "time"))
			events = append(events, event{at, what, "from " + wire.Text(d["queue"])})
		}
	}
	if n, last := m.Replays(); n > 0 {
		events = append(events, event{At: last, What: "Replayed " + count(n, "time")})
	}
	if !f.FirstAt.IsZero() && f.Attempts > 1 {
		events = append(events, event{f.FirstAt, "First attempt failed", "in " + f.Queue})
	}
	slices.SortStableFunc(events, func(a, b event) int { return a.At.Compare(b.At) })

	published := event{At: m.Timestamp, What: "Published"}
	if f.Exchange != "" || f.RoutingKey != "" {
		published.Where = fmt.Sprintf("to %s with key %s", cmp.Or(f.Exchange, "the default exchange"), cmp.Or(f.RoutingKey, `""`))
	}
	parked := event{f.At, "Parked", "in " + m.Queue}
	if f.Attempts > 0 {
		parked.What += " after " + count(f.Attempts, "attempt")
	}
	return slices.Concat([]event{published}, events, []event{parked})
}

func (v *visit) showMessage() error {
	m, err := v.message()
	if err != nil {
		return err
	}
	if v.query.Has("download") {
		v.attach(m.Key() + ".bin")
		_, _ = v.w.Write(m.Body) // Nobody is left to tell of an error.
		return nil
	}
	v.target.Cause = m.Cause().Key
	v.render(http.StatusOK, "message", cmp.Or(m.ID, "Message"), struct {
		Message  deadletter.Message
		Body     body
		History  []event
		TraceURL string
	}{m, bodyOf(m), history(m), strings.ReplaceAll(v.config.TraceURL, "{id}", m.TraceID())})
	return nil
}

// attach makes the response a download, which no browser renders.
func (v *visit) attach(name string) {
	v.w.Header().Set("Content-Type", "application/octet-stream")
	v.w.Header().Set("Content-Disposition", `attachment; filename="`+name+`"`)
}
