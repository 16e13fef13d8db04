package console

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/deadletter"
)

const (
	mostCauses = 200
	pageSize   = 50
)

// cause is a deadletter.Cause with the times that its chart needs.
type cause struct {
	deadletter.Cause
	Target target
	// Share is its part of the queue, in percent.
	Share float64
	Chart []bar
	times []time.Time
}

func (c *cause) add(m deadletter.Message) {
	if c.Count == 0 {
		c.Cause = m.Cause()
		c.Count, c.Target = 0, target{Queue: m.Queue, Cause: c.Key}
	}
	c.Count++
	if t := m.Time(); !t.IsZero() {
		c.times = append(c.times, t)
	}
}

// finish puts the causes on one time axis, so that their charts compare.
func finish(total int, causes ...*cause) {
	var ends []time.Time
	for _, c := range causes {
		c.Share = 100 * float64(c.Count) / float64(max(total, 1))
		if len(c.times) > 0 {
			c.First, c.Last = slices.MinFunc(c.times, time.Time.Compare), slices.MaxFunc(c.times, time.Time.Compare)
			ends = append(ends, c.First, c.Last)
		}
	}
	slices.SortFunc(ends, time.Time.Compare)
	for _, c := range causes {
		if len(c.times) > 0 {
			c.Chart = chart(c.times, ends[0], ends[len(ends)-1])
		}
	}
}

// partial turns the error of a scan that read something into a notice.
func partial(report deadletter.Report, err error) (notice string, _ error) {
	if errors.Is(err, broker.ErrIncomplete) && report.Read > 0 {
		return err.Error(), nil
	}
	return "", err
}

func (v *visit) showCauses() error {
	var page struct {
		deadletter.Report
		Causes     []*cause
		Kinds      int
		Incomplete string
	}
	byKey := map[string]*cause{}
	report, err := v.scan(func(m deadletter.Message) {
		key := m.Cause().Key
		if byKey[key] == nil {
			byKey[key] = &cause{}
			page.Causes = append(page.Causes, byKey[key])
		}
		byKey[key].add(m)
	})
	if page.Incomplete, err = partial(report, err); err != nil {
		return err
	}
	slices.SortStableFunc(page.Causes, func(a, b *cause) int { return cmp.Compare(b.Count, a.Count) })
	page.Report, page.Kinds, page.Causes = report, len(page.Causes), page.Causes[:min(len(page.Causes), mostCauses)]
	finish(report.Read, page.Causes...)
	v.render(http.StatusOK, "causes", v.target.Queue, page)
	return nil
}

// row is a message in a list. It keeps no body, since a page of them could be huge.
type row struct {
	Target      target
	ID, Preview string
	Time        time.Time
	broker.Failure
}

// showMessages lists a cause's messages, or those that a search finds.
func (v *visit) showMessages() error {
	var page struct {
		deadletter.Report
		Cause                            cause
		Rows                             []row
		From, To                         int
		Find, Previous, Next, Incomplete string
	}
	page.Find = strings.TrimSpace(v.query.Get("find"))
	skip, _ := strconv.Atoi(v.query.Get("skip")) // Anything else means the first page.
	skip = max(skip, 0)
	report, err := v.scan(func(m deadletter.Message) {
		if page.Find != "" && !mentions(m, page.Find) {
			return
		}
		if page.Cause.add(m); page.Cause.Count > skip && len(page.Rows) < pageSize {
			page.Rows = append(page.Rows, row{target{m.Queue, m.Cause().Key, m.Key()}, m.ID, preview(m), m.Time(), m.Failure})
		}
	})
	if page.Incomplete, err = partial(report, err); err != nil {
		return err
	}
	at := func(skip int) string { return v.target.Link("find", page.Find, "skip", strconv.Itoa(skip)) }
	switch {
	case page.Cause.Count == 0 && page.Find == "" && page.Incomplete != "":
		return errors.New(page.Incomplete)
	case page.Cause.Count == 0 && page.Find == "":
		return deadletter.ErrNoMatch
	case page.Rows == nil && skip > 0:
		return v.redirect(at(0))
	}
	page.Report, page.From, page.To = report, skip+1, skip+len(page.Rows)
	if skip > 0 {
		page.Previous = at(max(skip-pageSize, 0))
	}
	if page.To < page.Cause.Count {
		page.Next = at(page.To)
	}
	finish(report.Read, &page.Cause)
	v.render(http.StatusOK, "messages", cmp.Or(page.Find, page.Cause.Error, "Cause"), page)
	return nil
}

func mentions(m deadletter.Message, text string) bool {
	if m.ID == text || m.TraceID() == text || (deadletter.Filter{Error: text}).Match(m) {
		return true
	}
	body, _ := m.Text()
	return strings.Contains(body, text)
}
