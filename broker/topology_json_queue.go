package broker

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"
)

type queueFields Queue

// queueJSON is a queue in a topology file. Its own fields hide the embedded ones.
type queueJSON struct {
	queueFields
	MessageTTL      duration `json:"message_ttl,omitempty"`
	ConsumerTimeout duration `json:"consumer_timeout,omitempty"`
}

// MarshalJSON writes durations as text such as "30s". It refuses an argument
// that would be read back as something else.
func (q Queue) MarshalJSON() ([]byte, error) {
	for _, arguments := range []map[string]any{q.Arguments, q.DeadLetter.Arguments} {
		for name, value := range arguments {
			if !survivesJSON(value) {
				return nil, fmt.Errorf("queue %q: argument %q holds a %T, which a topology file cannot: use text, numbers and booleans", q.Name, name, value)
			}
		}
	}
	return json.Marshal(queueJSON{queueFields(q), duration(q.MessageTTL), duration(q.ConsumerTimeout)})
}

// UnmarshalJSON reads whole numbers among the arguments as int64, since the
// broker refuses a float for a length or a time.
func (q *Queue) UnmarshalJSON(data []byte) error {
	var file queueJSON
	if err := decodeStrictly(data, &file); err != nil {
		var named struct{ Name string }
		if json.Unmarshal(data, &named) != nil || named.Name == "" {
			return fmt.Errorf("a queue: %w", err)
		}
		return fmt.Errorf("queue %q: %w", named.Name, err)
	}
	*q = Queue(file.queueFields)
	q.MessageTTL, q.ConsumerTimeout = time.Duration(file.MessageTTL), time.Duration(file.ConsumerTimeout)
	var outOfRange []error
	resolveNumbers(q.Arguments, &outOfRange)
	resolveNumbers(q.DeadLetter.Arguments, &outOfRange)
	if err := errors.Join(outOfRange...); err != nil {
		return fmt.Errorf("queue %q: %w", q.Name, err)
	}
	return nil
}

func survivesJSON(value any) bool {
	switch v := value.(type) {
	case nil, bool, string, int, int8, int16, int32, int64, uint8, uint16, uint32, float32, float64:
	case []any:
		for _, item := range v {
			if !survivesJSON(item) {
				return false
			}
		}
	case map[string]any:
		for _, item := range v {
			if !survivesJSON(item) {
				return false
			}
		}
	default:
		return false
	}
	return true
}

// resolveNumbers replaces every json.Number, in place within lists and tables.
func resolveNumbers(value any, outOfRange *[]error) any {
	switch v := value.(type) {
	case []any:
		for i, item := range v {
			v[i] = resolveNumbers(item, outOfRange)
		}
	case map[string]any:
		for name, item := range v {
			v[name] = resolveNumbers(item, outOfRange)
		}
	case json.Number:
		if n, err := v.Int64(); err == nil {
			return n
		}
		f, err := v.Float64()
		switch {
		case err != nil || math.Abs(f) > 1<<53:
			*outOfRange = append(*outOfRange, fmt.Errorf("the argument %s is too large to be read exactly", v))
		case f == math.Trunc(f):
			return int64(f)
		}
		return f
	}
	return value
}

// duration is written as people do: "1h" and "1h30m", not "1h0m0s".
type duration time.Duration

func (d duration) MarshalText() ([]byte, error) {
	text := time.Duration(d).String()
	if strings.HasSuffix(text, "m0s") {
		text = strings.TrimSuffix(text, "0s")
	}
	if strings.HasSuffix(text, "h0m") {
		text = strings.TrimSuffix(text, "0m")
	}
	return []byte(text), nil
}

func (d *duration) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	// A bare number could be meant in any unit, so only 0 parses.
	parsed, err := time.ParseDuration(strings.ReplaceAll(strings.Trim(string(data), `"`), " ", ""))
	if err != nil {
		return fmt.Errorf(`%s is not a duration: write one such as "500ms", "30s" or "48h"`, data)
	}
	*d = duration(parsed)
	return nil
}
