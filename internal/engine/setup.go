package engine

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/plan"
	"github.com/backstop/backstop/internal/transport"
)

// Declare adds t to the engine's topology, and sets up its exchanges, work queues
// and dead-letter queues. What the engine has already may be repeated.
func (e *Engine) Declare(ctx context.Context, t broker.Topology) error {
	if e.life.Err() != nil {
		return broker.ErrClosed
	}
	p, err := e.extend(t)
	if err != nil {
		return err
	}
	return e.setUp(ctx, p.PublicOf(t), compare)
}

func (e *Engine) extend(t broker.Topology) (*plan.Plan, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	whole := broker.Topology{Exchanges: union(e.topology.Exchanges, t.Exchanges), Queues: union(e.topology.Queues, t.Queues)}
	p, err := plan.New(whole)
	if err == nil {
		e.topology = whole
		e.current.Store(p)
	}
	return p, err
}

func union[T any](have, more []T) []T {
	return slices.Concat(have, slices.DeleteFunc(slices.Clone(more), func(item T) bool {
		return slices.ContainsFunc(have, func(other T) bool { return reflect.DeepEqual(item, other) })
	}))
}

// rigour is how closely an object in Verify mode is looked at.
type rigour bool

const (
	compare   rigour = true
	existOnly rigour = false
)

// setUp treats each object as its mode says, and reports all that are wrong.
func (e *Engine) setUp(ctx context.Context, o plan.Objects, r rigour) error {
	var errs []error
	failed := map[string]bool{}
	// try reports whether it is worth going on.
	try := func(subject string, mode broker.Mode, inspect, declare func() error) bool {
		err := apply(mode, r, inspect, declare)
		if err != nil {
			failed[subject] = true
			errs = append(errs, explain(subject, mode, err))
		}
		return ctx.Err() == nil && !errors.Is(err, broker.ErrUnavailable)
	}
	for _, x := range o.Exchanges {
		if !try(exchangeNamed(x.Name), x.Mode,
			func() error { return e.transport.InspectExchange(ctx, x.Name) },
			func() error { return e.transport.DeclareExchange(ctx, x) }) {
			return errors.Join(append(errs, ctx.Err())...)
		}
	}
	flusher, flushes := e.transport.(transport.Flusher)
	var atRisk []string
	for _, q := range o.Queues {
		if flushes && q.Mode == broker.Declare && q.IsQuorum() && !e.exists(ctx, q.Name) {
			e.unflushed.Store(q.Name, true)
		}
		if !try(queueNamed(q.Name), q.Mode,
			func() error { _, err := e.transport.InspectQueue(ctx, q.Name); return err },
			func() error { return e.transport.DeclareQueue(ctx, q) }) {
			return errors.Join(append(errs, ctx.Err())...)
		}
		if _, isNew := e.unflushed.Load(q.Name); isNew && !failed[queueNamed(q.Name)] {
			atRisk = append(atRisk, q.Name)
		}
	}
	// Before the bindings, so that no message reaches a queue that may be forgotten.
	if len(atRisk) > 0 {
		newest := atRisk[len(atRisk)-1]
		if err := flusher.Flush(ctx, newest); err != nil {
			return errors.Join(append(errs, explain(queueNamed(newest), broker.Declare, err))...)
		}
		for _, name := range atRisk {
			e.unflushed.Delete(name)
		}
	}
	for _, b := range o.Bindings {
		if b.Mode != broker.Declare || failed[exchangeNamed(b.Exchange)] || failed[queueNamed(b.Queue)] {
			continue
		}
		if err := e.transport.Bind(ctx, b); err != nil {
			errs = append(errs, explainBinding(b, err))
		}
	}
	return errors.Join(errs...)
}

func (e *Engine) exists(ctx context.Context, queue string) bool {
	_, err := e.transport.InspectQueue(ctx, queue)
	return err == nil
}

func exchangeNamed(name string) string { return fmt.Sprintf("exchange %q", name) }
func queueNamed(name string) string    { return fmt.Sprintf("queue %q", name) }

func apply(mode broker.Mode, r rigour, inspect, declare func() error) error {
	if mode == broker.Declare {
		return declare()
	}
	err := inspect()
	if err == nil && mode == broker.Verify && r == compare {
		// Declaring what exists is the protocol's only way to compare it.
		err = declare()
	}
	if errors.Is(err, broker.ErrDenied) {
		// An account may use what it has no right to look at.
		return nil
	}
	return err
}

func explain(subject string, mode broker.Mode, err error) error {
	switch {
	case errors.Is(err, broker.ErrMismatch):
		return fmt.Errorf("%s differs from the topology (%w): make its Type, Kind or Arguments match, or set its Mode to LeaveAlone; see docs/rabbitmq.md#migrating", subject, err)
	case errors.Is(err, broker.ErrDenied):
		return fmt.Errorf("%s cannot be declared by this account (%w): grant the right, or have it created and set its Mode to Verify; see docs/rabbitmq.md#permissions", subject, err)
	case errors.Is(err, broker.ErrNotFound) && mode != broker.Declare:
		return fmt.Errorf("%s does not exist (%w), and its mode is %s: create it, or set its Mode to Declare", subject, err, mode)
	}
	return fmt.Errorf("%s: %w", subject, err)
}

func explainBinding(b plan.Binding, err error) error {
	err = fmt.Errorf("queue %q cannot be bound to exchange %q (%w)", b.Queue, b.Exchange, err)
	switch {
	case errors.Is(err, broker.ErrDenied):
		return fmt.Errorf("%w: grant read on the exchange and write on the queue, or have them bound and set the queue's Mode to Verify; see docs/rabbitmq.md#permissions", err)
	case errors.Is(err, broker.ErrNotFound):
		return fmt.Errorf("%w: create the exchange, or list it in Topology.Exchanges", err)
	}
	return err
}

// prepare sets up what a consumer of w needs, and tries the rights that it would
// otherwise first need when a message fails.
func (e *Engine) prepare(ctx context.Context, w *plan.Work) error {
	o := e.plan().Around(w)
	for i, step := range plan.Ladder() {
		// Our own steps are declared when first used, and one proves the right to.
		if i == 0 || w.Private.Mode != broker.Declare {
			o.Add(w.Step(step))
		}
	}
	if err := e.setUp(ctx, o, compare); err != nil {
		return err
	}

	var errs []error
	write := func(exchange, key, otherwise string) {
		if err := e.transport.CanPublish(ctx, plan.WireName(exchange), key); err != nil {
			errs = append(errs, fmt.Errorf("queue %q needs to publish to exchange %q (%w): grant write on it%s; see docs/rabbitmq.md#permissions", w.Name, exchange, err, otherwise))
		}
	}
	write(w.Private.Wait, w.Name, "")
	write(w.Private.Return, w.Name, "")
	if !w.DeadLetter.ByReject {
		_, key := w.ParkAddress(w.Name)
		write(w.DeadLetter.Exchange, key, ", or set DeadLetter.ByReject")
	}
	if checker, ok := e.transport.(transport.ReadChecker); ok {
		for _, queue := range []string{w.Name, w.Private.Suspect, w.AloneQueue()} {
			if err := checker.CanConsume(ctx, queue); err != nil {
				errs = append(errs, fmt.Errorf("queue %q cannot be consumed (%w): grant read on it; see docs/rabbitmq.md#permissions", queue, err))
			}
		}
	}
	return errors.Join(errs...)
}
