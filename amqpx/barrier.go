package amqpx

import (
	"context"
	"time"
)

// A channel in the broker passes up to 32 settlements at a time to a quorum queue.
// It keeps the rest until the queue has logged those, and drops them if it is
// closed first. No request waits for that without also taking a message, so after
// a burst Close gives the queue time.
const (
	burstFrames = 24
	burstSpan   = 2 * time.Second
	burstLinger = 500 * time.Millisecond
)

// recentFrames holds the times of the last settlements that were sent.
type recentFrames struct {
	at   [burstFrames]time.Time
	next int
}

func (r *recentFrames) add(n int) {
	now := time.Now()
	for range min(n, burstFrames) {
		r.at[r.next] = now
		r.next = (r.next + 1) % burstFrames
	}
}

func (r *recentFrames) burst() bool { return time.Since(r.at[r.next]) < burstSpan }

func (c *channel) Close(ctx context.Context) error {
	signal(c.closing)
	select {
	case <-c.ctx.Done():
		return nil
	case <-ctx.Done():
		c.end(errChannelClosed)
		return c.link.explain(context.Cause(ctx))
	}
}

// shut closes the channel after the last settlement has been sent.
func (c *channel) shut() {
	defer c.end(errChannelClosed)
	c.calling.Lock()
	defer c.calling.Unlock()
	// The answer to any request shows that the broker has read all before it.
	if c.recent.burst() && c.ch.Qos(1, 0, false) == nil {
		sleep(c.ctx, burstLinger)
	}
	c.ch.Close()
}
