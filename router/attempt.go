package router

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/wire"
)

// result is how one pass through the stack ended.
type result int

const (
	// interrupted is no fault of the message's, and spends no attempt.
	interrupted result = iota
	handled
	// failed leaves a verdict on the record, perhaps with no action.
	failed
)

// handle gives a message one attempt, and leaves any waiting to the broker.
func (r *runner) handle(received broker.Received) {
	r.busy.Add()
	defer r.busy.Done()
	settle(received, r.attempt(received))
}

func settle(received broker.Received, res result) {
	// Middleware may be watching the message's Acked and Nacked.
	switch m := received.Message(); res {
	case handled:
		m.Ack()
		received.Ack()
	case failed:
		m.Nack()
		received.Nack()
	case interrupted:
		m.Nack()
		received.Return()
	}
}

var errNacked = errors.New("the handler or a middleware called Nack")

func (r *runner) attempt(received broker.Received) result {
	m := received.Message()
	ctx := m.Context()
	defer m.SetContext(ctx)
	d := broker.DeliveryFrom(ctx)
	d.Verdict = broker.Verdict{}
	if d.ID != "" {
		d.IdempotencyKey = r.keyPrefix + d.ID
	}

	var err error
	if !received.Run(func() { err = r.runStack(ctx, d, m) }) {
		return interrupted
	}
	if err == nil && nacked(m) {
		d.Verdict, err = broker.Verdict{}, errNacked
	}
	switch {
	case err == nil:
		return handled
	case ctx.Err() != nil:
		return interrupted
	case d.Verdict.Action == "":
		d.Verdict = VerdictOf(err)
	case d.Verdict.Err == nil:
		d.Verdict.Err = err
	}
	r.logFailure(ctx, d)
	return failed
}

func nacked(m *message.Message) bool {
	select {
	case <-m.Nacked():
		return true
	default:
		return false
	}
}

func (r *runner) runStack(ctx context.Context, d *broker.Delivery, m *message.Message) (err error) {
	defer catch(&err)
	results, err := r.stack(m)
	if err != nil || len(results) == 0 {
		return err
	}
	d.Verdict = broker.Verdict{}
	c := &call{Context: ctx, binding: &r.binding, record: d}
	if err := c.addAll(results); err != nil {
		return err
	}
	return c.publish(fromMiddleware, c.end())
}

// core is the innermost layer: it calls the handler and publishes its follow-ups,
// so that no middleware takes the message for done before they are confirmed.
func (r *runner) core(handle handleFunc) message.HandlerFunc {
	return func(m *message.Message) (_ []*message.Message, err error) {
		defer catch(&err)
		c := &call{Context: m.Context(), binding: &r.binding, record: broker.DeliveryFrom(m.Context())}
		if c.record == nil {
			return nil, errors.New("a middleware replaced the message's context: derive the new one from msg.Context()")
		}
		if r.OrderBy != nil {
			if err, ok := c.Value(keyErrorKey{}).(error); ok {
				return nil, err
			}
		}
		err = handle(c, m)
		followUps := c.end()
		if err == nil && nacked(m) {
			err = errNacked
		}
		if err != nil {
			return nil, err
		}
		return nil, c.publish(fromHandler, followUps)
	}
}

func (r *runner) logFailure(ctx context.Context, d *broker.Delivery) {
	v := d.Verdict
	level, text, detail := slog.LevelWarn, "failed; delivering again", slog.Attr{}
	switch {
	case v.Action == broker.Retry:
		text, detail = "failed; retrying", slog.Duration("in", v.Delay)
	case v.Action == broker.Postpone:
		level, text, detail = slog.LevelDebug, "postponed", slog.Duration("by", v.Delay)
	case v.Action == broker.Park && d.CanPark:
		level, text, detail = slog.LevelError, "failed; parking", slog.String("reason", string(v.Reason))
	case v.Action == broker.Park:
		level, text = slog.LevelError, "failed, and cannot be parked; delivering again: add middleware.Poison with a Publisher"
	}
	if !r.logger.Enabled(ctx, level) {
		return
	}
	attrs := []slog.Attr{slog.String("id", wire.CutError(d.ID)), slog.Int("attempt", d.Attempt), detail, slog.String("error", wire.CutError(fmt.Sprint(v.Err)))}
	if p, ok := errors.AsType[*PanicError](v.Err); ok {
		attrs = append(attrs, slog.String("stack", string(p.Stack)))
	}
	r.logger.LogAttrs(ctx, level, text, attrs...)
}
