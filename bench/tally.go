package main

import (
	"fmt"
	"sync/atomic"
)

// tally knows which messages were handled, and reads the clock at the last of the
// warm-up and at the last of all. A bit for each keeps it out of the memory figures.
type tally struct {
	total, warmUp  int64
	seen           []atomic.Uint64
	count, repeats atomic.Int64

	read       func() usage
	start, end usage
	done       chan struct{}
}

func newTally(total, warmUp int, read func() usage) *tally {
	return &tally{
		total: int64(total), warmUp: int64(warmUp), read: read,
		seen: make([]atomic.Uint64, total/64+1), done: make(chan struct{}),
	}
}

func (t *tally) handled(number int) {
	bit := uint64(1) << (number % 64)
	if t.seen[number/64].Or(bit)&bit != 0 {
		t.repeats.Add(1)
		return
	}
	switch t.count.Add(1) {
	case t.warmUp:
		t.start = t.read()
	case t.total:
		t.end = t.read()
		close(t.done)
	}
}

func (t *tally) verify() error {
	if count, repeats := t.count.Load(), t.repeats.Load(); count != t.total || repeats > 0 {
		return fmt.Errorf("handled %d of %d messages, with %d repeats", count, t.total, repeats)
	}
	return nil
}
