package faults

import (
	"testing"
	"time"
)

// reach waits for cond. It gives up only when progress, which may be nil, has
// stood still for the whole patience: a slow machine makes no test fail.
func reach(progress func() int, cond func() bool) bool {
	last, since := -1, time.Now()
	for pause := time.Millisecond; !cond(); pause = min(2*pause, 40*time.Millisecond) {
		if progress != nil {
			if now := progress(); now != last {
				last, since = now, time.Now()
			}
		}
		if time.Since(since) > *patience {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

func await(t *testing.T, what string, progress func() int, cond func() bool) {
	t.Helper()
	if !reach(progress, cond) {
		t.Fatalf("gave up waiting for %s", what)
	}
}
