package engine

import (
	"context"
	"sync/atomic"
	"time"
)

// gate lets handlers run side by side, or one suspect with none beside it.
// Unlike a sync.RWMutex, every wait at it can be given up.
type gate struct {
	running atomic.Int64
	// shut holds a channel that is closed when the gate opens again.
	shut atomic.Pointer[chan struct{}]
	idle chan struct{}
	turn chan struct{}
}

func newGate() *gate { return &gate{idle: make(chan struct{}, 1), turn: make(chan struct{}, 1)} }

// enter reports false if ctx ended first. Otherwise leave must follow.
func (g *gate) enter(ctx context.Context) bool {
	for {
		g.running.Add(1)
		reopened := g.shut.Load()
		if reopened == nil {
			return true
		}
		g.leave()
		select {
		case <-*reopened:
		case <-ctx.Done():
			return false
		}
	}
}

func (g *gate) leave() {
	if g.running.Add(-1) == 0 && g.shut.Load() != nil {
		nudge(g.idle)
	}
}

// clear shuts the gate and waits for all to leave. If that takes longer than
// patience it gives up, so that one slow handler does not stall the others for good.
func (g *gate) clear(ctx context.Context, patience time.Duration) (reopen func(), ok bool) {
	select {
	case g.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, false
	}
	reopened := make(chan struct{})
	g.shut.Store(&reopened)
	reopen = func() {
		g.shut.Store(nil)
		close(reopened)
		<-g.turn
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for g.running.Load() > 0 {
		select {
		case <-g.idle:
		case <-ctx.Done():
			reopen()
			return nil, false
		}
	}
	return reopen, true
}

func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
