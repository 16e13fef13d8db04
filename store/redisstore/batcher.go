package redisstore

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"
)

const (
	// overdue is how long after a batch has left a new step stops waiting for
	// its answer. Waiting makes batches large; not waiting for long keeps a
	// distant server or one stuck connection from holding up everybody.
	overdue = time.Millisecond
	// maxSenders bounds the goroutines that a frozen server can collect.
	maxSenders = 16
)

// batcher lets concurrent callers share round trips. A step leaves at once when
// nothing is in flight, and otherwise with all that gathered meanwhile.
//
// go-redis's AutoPipeliner batches in the same way, but is marked experimental,
// ignores a caller's context once the command is queued, does not support Ring,
// keeps goroutines until it is closed, and would run the script once for each
// key rather than once for each batch.
type batcher struct {
	script *script

	mu       sync.Mutex
	next     *batch // nil if no step is waiting to leave
	senders  int
	lastSent time.Time
}

type batch struct {
	steps []*step
	done  chan struct{}
}

// do never talks to Redis on the caller's goroutine, because go-redis lets a
// read outlast its context.
func (b *batcher) do(ctx context.Context, st *step) error {
	if err := ctx.Err(); err != nil {
		return unavailable(err)
	}
	b.mu.Lock()
	joined := b.join(st)
	if b.senders == 0 || b.senders < maxSenders && time.Since(b.lastSent) > overdue {
		b.senders++
		b.lastSent = time.Now()
		go b.send()
	}
	b.mu.Unlock()

	select {
	case <-joined.done:
		return st.err
	case <-ctx.Done():
		return b.abandon(joined, st, ctx.Err())
	}
}

func (b *batcher) join(st *step) *batch {
	if b.next == nil {
		b.next = &batch{steps: make([]*step, 0, 32), done: make(chan struct{})}
	}
	b.next.steps = append(b.next.steps, st)
	return b.next
}

func (b *batcher) abandon(joined *batch, st *step, cause error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	select {
	case <-joined.done:
		return st.err
	default:
	}
	st.abandoned = true
	if joined == b.next {
		joined.steps = slices.DeleteFunc(joined.steps, func(s *step) bool { return s == st })
	}
	return unavailable(cause)
}

func (b *batcher) send() {
	for leaving := b.take(); leaving != nil; leaving = b.take() {
		b.script.run(leaving.steps)
		if b.finish(leaving) {
			// The callers just woken are about to bring their next steps.
			runtime.Gosched()
		}
	}
}

// take returns the next batch, or nil once the sender is to stop.
func (b *batcher) take() *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	leaving := b.next
	b.next = nil
	if leaving == nil {
		// Any sender that remains is overdue, or nearly: don't wait for it.
		b.senders--
		b.lastSent = time.Time{}
		return nil
	}
	b.lastSent = time.Now()
	return leaving
}

// finish wakes the batch's callers, and reports whether the store is busy.
func (b *batcher) finish(sent *batch) (busy bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, st := range sent.steps {
		// A claim that nobody waited for would hold up its message for a lease.
		if st.abandoned && st.verb == verbClaim && st.err == nil {
			b.join(&step{verb: verbRelease, key: st.key, token: st.token})
		}
	}
	close(sent.done)
	return len(sent.steps) > 1 || b.next != nil
}
