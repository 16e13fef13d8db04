package middleware

import (
	"context"
	"errors"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/store"
)

// commit ends a transactional claim, whose failure is the attempt's.
func (g *guard) commit(c call, l *lease) error {
	switch err := l.end(l.claim.Complete); {
	case errors.Is(err, store.ErrUnavailable):
		return g.outage(c, err)
	case errors.Is(err, store.ErrLost):
		return c.postpone(storePause, err)
	default:
		return err
	}
}

// complete writes the done mark for effects that already stand. It cannot fail
// the message, because another attempt would repeat them.
func (g *guard) complete(c call, l *lease) {
	err := l.end(l.claim.Complete)
	if err == nil {
		return
	}
	giveUp := time.Now().Add(g.terms.Lease)
	for pause := 50 * time.Millisecond; errors.Is(err, store.ErrUnavailable); pause = min(2*pause, storePause) {
		if time.Now().After(giveUp) || !sleep(c.ctx, pause) {
			break
		}
		err = l.end(l.claim.Complete)
	}
	if err != nil {
		c.logger().Warn("the message was handled but not marked as done, so a duplicate would be handled too", "error", err)
	}
}

// completeOnAck keeps the claim until a stock router, which publishes after the
// middleware has returned, settles the message.
func (g *guard) completeOnAck(c call, l *lease) {
	// The record is the adapter's again once the message is settled, and a
	// subscriber cancels the message's context right after an ack.
	record, ended := *c.Delivery, c.ctx.Done()
	c.Delivery, c.ctx = &record, context.WithoutCancel(c.ctx)
	abandoned, released := make(chan struct{}), make(chan struct{})
	g.unacked.Store(c.msg, func() {
		close(abandoned)
		<-released
	})
	go func() {
		defer close(released)
		defer g.unacked.Delete(c.msg)
		var neverSettled <-chan time.Time
		for {
			select {
			case <-ended:
				ended, neverSettled = nil, time.After(g.terms.Lease)
				continue
			case <-c.msg.Acked():
				g.complete(c, l)
				return
			case <-c.msg.Nacked():
			case <-abandoned:
			case <-neverSettled:
			}
			_ = l.end(l.claim.Release) // an unreleased key lapses with its lease
			return
		}
	}()
}

// abandon releases the claim of a message that is being attempted again without
// having been settled, as when a middleware further out failed it after the
// handler had succeeded. It would otherwise wait for itself.
func (g *guard) abandon(msg *message.Message) {
	if release, ok := g.unacked.LoadAndDelete(msg); ok {
		release.(func())()
	}
}
