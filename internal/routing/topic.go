// Package routing matches routing keys against topic patterns as RabbitMQ does.
package routing

import "strings"

// Match reports whether key fits pattern. Both are words between dots; in the
// pattern "*" stands for one word and "#" for any number of them.
func Match(pattern, key string) bool {
	want, have := words(pattern), words(key)
	// On a mismatch the last "#" takes one more word, which keeps patterns with
	// many of them from taking exponential time.
	hash, taken := -1, 0
	w, h := 0, 0
	for h < len(have) {
		switch {
		case w < len(want) && want[w] == "#":
			hash, taken = w, h
			w++
		case w < len(want) && (want[w] == "*" || want[w] == have[h]):
			w++
			h++
		case hash >= 0:
			taken++
			w, h = hash+1, taken
		default:
			return false
		}
	}
	for w < len(want) && want[w] == "#" {
		w++
	}
	return w == len(want)
}

func words(s string) []string {
	if s == "" {
		return nil
	}
	return strings.Split(s, ".")
}
