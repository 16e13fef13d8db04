package routing

import (
	"math/rand/v2"
	"strings"
	"testing"
)

func TestTopicPatterns(t *testing.T) {
	for _, c := range []struct {
		pattern     string
		fit, misfit []string
	}{
		{"order.created", []string{"order.created"}, []string{"", "order", "Order.created", "order.created.", "order.created.eu"}},
		{"order.created.#", []string{"order.created", "order.created.", "order.created.eu.de"}, []string{"order", "order.createdx", "order.charged"}},
		{"order.*", []string{"order.created", "order."}, []string{"order", "order.created.eu"}},
		{"#", []string{"", ".", "a", "a.b.c"}, nil},
		{"*", []string{"a", "*", "#"}, []string{"", ".", "a.b"}},
		{"", []string{""}, []string{"a", "."}},
		{"#.eu", []string{"eu", "eu.eu", "a.b.eu"}, []string{"eu.a"}},
		{"a.#.b.*", []string{"a.b.c", "a.b.b.b", "a.x.b.y.b.z"}, []string{"a.b", "a.b.c.d"}},
		{"*.*", []string{".", "a.b"}, []string{"a"}},
		{"ord*.#s", []string{"ord*.#s"}, []string{"order.s"}},
		{"a.b", nil, []string{"a.*", "#"}},
		// A matcher that backtracks over every "#" would never finish this one.
		{strings.Repeat("#.a.", 60) + "b", []string{strings.Repeat("a.", 120) + "b"}, []string{strings.Repeat("a.", 120) + "c"}},
	} {
		for _, key := range c.fit {
			if !Match(c.pattern, key) {
				t.Errorf("pattern %q refuses key %q", c.pattern, key)
			}
		}
		for _, key := range c.misfit {
			if Match(c.pattern, key) {
				t.Errorf("pattern %q admits key %q", c.pattern, key)
			}
		}
	}
}

// byDefinition is the rule as AMQP states it, at exponential cost.
func byDefinition(pattern, key []string) bool {
	switch {
	case len(pattern) == 0:
		return len(key) == 0
	case pattern[0] == "#":
		return byDefinition(pattern[1:], key) || len(key) > 0 && byDefinition(pattern, key[1:])
	}
	return len(key) > 0 && (pattern[0] == "*" || pattern[0] == key[0]) && byDefinition(pattern[1:], key[1:])
}

func agreesWithTheDefinition(t *testing.T, pattern, key string) {
	if got, want := Match(pattern, key), byDefinition(words(pattern), words(key)); got != want {
		t.Fatalf("Match(%q, %q) = %t, want %t", pattern, key, got, want)
	}
}

func TestMatchAgreesWithTheDefinition(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	dotted := func() string {
		parts := make([]string, r.IntN(7))
		for i := range parts {
			parts[i] = []string{"a", "a", "b", "", "*", "#"}[r.IntN(6)]
		}
		return strings.Join(parts, ".")
	}
	for range 50_000 {
		agreesWithTheDefinition(t, dotted(), dotted())
	}
}

func FuzzMatch(f *testing.F) {
	f.Add("a.#.b.*", "a.x.b.y.b.z")
	f.Fuzz(func(t *testing.T, pattern, key string) {
		agreesWithTheDefinition(t, pattern[:min(len(pattern), 16)], key[:min(len(key), 16)])
	})
}
