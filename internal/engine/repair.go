package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/plan"
)

// repairs lets all who find the same objects missing share one set-up.
type repairs struct {
	// clock orders repairs against the failures that call for them.
	clock atomic.Uint64
	mu    sync.Mutex
	jobs  map[string]*repair
}

type repair struct {
	busy    chan struct{}
	good    atomic.Bool
	started uint64
	err     error
}

func (r *repairs) now() uint64 { return r.clock.Load() }

func (r *repairs) job(name string) *repair {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.jobs[name] == nil {
		if r.jobs == nil {
			r.jobs = map[string]*repair{}
		}
		r.jobs[name] = &repair{busy: make(chan struct{}, 1)}
	}
	return r.jobs[name]
}

// need is a group of objects that are set up together.
type need struct {
	name    string
	objects func() plan.Objects
}

func (e *Engine) needPublic() need { return need{"public", e.plan().Public} }

func (e *Engine) needAround(w *plan.Work) need {
	return need{"around " + w.Name, func() plan.Objects { return e.plan().Around(w) }}
}

func needStep(w *plan.Work, step plan.Step) need {
	return need{"step " + w.WaitQueue(step), func() plan.Objects {
		o := w.Loop()
		o.Add(w.Step(step))
		return o
	}}
}

// repair sets up n, unless that was begun after the moment since.
func (e *Engine) repair(ctx context.Context, n need, since uint64) error {
	job := e.repairs.job(n.name)
	select {
	case job.busy <- struct{}{}:
		defer func() { <-job.busy }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if job.started > since {
		return job.err
	}
	started := e.repairs.clock.Add(1)
	err := e.setUp(ctx, n.objects(), existOnly)
	// One caller's deadline says nothing to the others.
	if ctx.Err() == nil {
		job.started, job.err = started, err
		job.good.Store(err == nil)
	}
	return err
}

// ensure sets up n if this engine has not yet.
func (e *Engine) ensure(ctx context.Context, n need) error {
	since := e.repairs.now()
	if e.repairs.job(n.name).good.Load() {
		return nil
	}
	return e.repair(ctx, n, since)
}

// missing reports whether a publish failed in a way that a set-up may mend.
func missing(err error) bool {
	return errors.Is(err, broker.ErrUnroutable) || errors.Is(err, broker.ErrNotFound)
}

// sendCopy sends an envelope that depends on n. If it does not arrive, n is set
// up and it is sent once more.
func (e *Engine) sendCopy(ctx context.Context, envelope broker.Envelope, n need) error {
	send := func() error { return errors.Join(e.transport.Send(ctx, []broker.Envelope{envelope})...) }
	since := e.repairs.now()
	err := send()
	// A publish that races a declare is refused rather than returned.
	if !missing(err) && !errors.Is(err, broker.ErrRefused) {
		return err
	}
	repairErr := e.repair(ctx, n, since)
	if err = send(); err != nil {
		return errors.Join(err, repairErr)
	}
	return nil
}
