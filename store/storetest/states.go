package storetest

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/backstop/backstop/store"
)

func completedKeyIsDone(f fixture) {
	c := f.claim()
	f.want("Complete", c.Complete(f.Context()), nil)
	f.want("a duplicate", f.state(), store.ErrDone)
	f.want("Complete again", c.Complete(f.Context()), nil)
	f.want("Renew after Complete", c.Renew(f.Context()), store.ErrLost)
	f.want("Release after Complete", c.Release(f.Context()), nil)
	f.want("a duplicate after Release", f.state(), store.ErrDone)
}

func claimedKeyIsRunning(f fixture) {
	c := f.claim()
	f.want("a twin", f.state(), store.ErrRunning)
	f.want("Renew", c.Renew(f.Context()), nil)
	f.want("a twin after Renew", f.state(), store.ErrRunning)
}

func releasedKeyIsAbsent(f fixture) {
	c := f.claim()
	f.want("Release", c.Release(f.Context()), nil)
	f.want("Renew after Release", c.Renew(f.Context()), store.ErrLost)
	f.want("the next attempt", f.state(), nil)
}

func endedClaimCannotTouchItsSuccessor(f fixture) {
	c := f.claim()
	f.want("Release", c.Release(f.Context()), nil)
	cannotTouchSuccessor(f, c)
}

func cannotTouchSuccessor(f fixture, old store.Claim) {
	successor := f.claim()
	f.want("the old Renew", old.Renew(f.Context()), store.ErrLost)
	f.want("the old Complete", old.Complete(f.Context()), store.ErrLost)
	f.want("the old Release", old.Release(f.Context()), nil)
	f.want("a twin", f.state(), store.ErrRunning)
	f.want("the successor's Complete", successor.Complete(f.Context()), nil)
	f.want("the old Release", old.Release(f.Context()), nil)
	f.want("a duplicate", f.state(), store.ErrDone)
}

func oneOfManyTwinsWins(f fixture) {
	for range 10 {
		f.key.ID += "+"
		var wins atomic.Int32
		var twins sync.WaitGroup
		for range 16 {
			twins.Go(func() {
				c, err := f.store.Claim(f.Context(), f.key, store.Terms{Lease: ample})
				if err == nil {
					wins.Add(1)
					err = c.Complete(f.Context())
				}
				if err != nil && !errors.Is(err, store.ErrRunning) && !errors.Is(err, store.ErrDone) {
					f.Errorf("a twin: %v", err)
				}
			})
		}
		twins.Wait()
		if wins.Load() != 1 {
			f.Fatalf("%d twins got the key, want 1", wins.Load())
		}
	}
}

func differentKeysNeverCollide(f fixture) {
	scope, long := f.key.Scope, strings.Repeat("x", 1<<20)
	keys := []store.Key{
		{Scope: scope + ":a", ID: "b"},
		{Scope: scope + "a", ID: ":b"},
		{Scope: scope + long + "1", ID: "a"},
		{Scope: scope + long + "2", ID: "a"},
	}
	for _, id := range []string{
		"", "a", "A", "a ", "a:b", "a\x00", "a\x00b", "\xff", "\xfe", "\u00e9", "e\u0301",
		"{a}", "*", "'; --", `\x61`, "\r\n", long + "1", long + "2",
	} {
		keys = append(keys, store.Key{Scope: scope, ID: id})
	}
	for _, f.key = range keys {
		f.want("Complete", f.claim().Complete(f.Context()), nil)
	}
	for _, f.key = range keys {
		f.want("a duplicate", f.state(), store.ErrDone)
	}
}

func zeroTermsAreSafe(f fixture) {
	f.want("Complete", f.claimWith(store.Terms{}).Complete(f.Context()), nil)
	outlast(brief)
	f.want("a duplicate", f.state(), store.ErrDone)
}

func endedContextClaimsNothing(f fixture) {
	ctx, cancel := context.WithCancel(f.Context())
	cancel()
	_, err := f.store.Claim(ctx, f.key, store.Terms{Lease: ample})
	f.want("Claim", err, store.ErrUnavailable)
	f.want("Claim", err, context.Canceled)
	f.want("the next attempt", f.state(), nil)
}

func claimOutlivesItsContext(f fixture) {
	ctx, cancel := context.WithCancel(f.Context())
	c, err := f.store.Claim(ctx, f.key, store.Terms{Lease: ample})
	cancel()
	f.want("Claim", err, nil)
	f.want("Complete", c.Complete(f.Context()), nil)
	f.want("a duplicate", f.state(), store.ErrDone)
}

func handlersContextFollowsItsParent(f fixture) {
	type name struct{}
	parent, cancel := context.WithCancel(context.WithValue(f.Context(), name{}, "value"))
	ctx := f.claim().Context(parent)
	f.want("the handler's context", ctx.Err(), nil)
	cancel()
	f.want("the handler's context", ctx.Err(), context.Canceled)
	if ctx.Value(name{}) != "value" {
		f.Error("the handler's context lost its parent's values")
	}
}

func detached(f fixture) context.Context { return context.WithoutCancel(f.Context()) }
