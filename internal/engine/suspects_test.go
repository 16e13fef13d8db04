package engine

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestCrashesMoveAMessageOneLaneAtATime(t *testing.T) {
	for _, c := range []struct {
		name                  string
		from                  lane
		carried, redeliveries int
		ordered               bool
		want                  int
	}{
		{"one crash", workLane, 0, 1, false, 1},
		{"a neighbour of many crashes is only a suspect", workLane, 0, 9, false, crashesToSuspect},
		{"a postponement keeps the count", workLane, 1, 1, false, crashesToSuspect},
		{"passing through is not charged", workLane, 4, 3, false, 4},
		{"a suspect that crashes runs alone", suspectLane, 2, 5, false, crashesToAlone},
		{"only crashes alone lead to parking", aloneLane, 4, 2, false, crashesToPark},
		{"an ordered message keeps its place", workLane, 0, 9, true, 0},
		{"but not for ever", workLane, 0, 10, true, crashesToAlone},
	} {
		if got := charge(c.from, c.carried, c.redeliveries, c.ordered); got != c.want {
			t.Errorf("%s: got %d crashes, want %d", c.name, got, c.want)
		}
	}
}

func TestTheGateWaitsForHandlersButNotForEver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g, ctx := newGate(), t.Context()
		g.enter(ctx)
		if _, ok := g.clear(ctx, time.Second); ok {
			t.Fatal("the gate was cleared with a handler inside")
		}
		time.AfterFunc(time.Second, g.leave)
		reopen, ok := g.clear(ctx, time.Minute)
		if !ok {
			t.Fatal("the gate was not cleared after the handler had left")
		}
		brief, cancel := context.WithTimeout(ctx, time.Hour)
		defer cancel()
		if g.enter(brief) {
			t.Fatal("a handler got in beside the suspect")
		}
		time.AfterFunc(time.Second, reopen)
		if !g.enter(ctx) {
			t.Fatal("the gate did not reopen")
		}
	})
}
