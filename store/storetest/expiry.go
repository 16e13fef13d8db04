package storetest

import (
	"time"

	"github.com/backstop/backstop/store"
)

func doneMarkExpiresWithItsRetention(f fixture) {
	c := f.claimWith(store.Terms{Lease: ample, Retention: brief})
	f.want("Complete", c.Complete(f.Context()), nil)
	outlast(brief)
	f.want("Complete of a late duplicate", f.claim().Complete(f.Context()), nil)
	f.want("a third copy", f.state(), store.ErrDone)
}

func transactionOutlivesTheLease(f fixture) {
	c := f.claimWith(store.Terms{Lease: brief})
	outlast(brief)
	f.want("a twin", f.state(), store.ErrRunning)
	f.want("Renew", c.Renew(f.Context()), nil)
	f.want("Complete", c.Complete(f.Context()), nil)
}

func expiredClaimCannotTouchItsSuccessor(f fixture) {
	c := f.claimWith(store.Terms{Lease: brief})
	outlast(brief)
	cannotTouchSuccessor(f, c)
}

func expiredClaimCompletesAFreeKey(f fixture) {
	c := f.claimWith(store.Terms{Lease: brief})
	outlast(brief)
	f.want("Renew", c.Renew(f.Context()), store.ErrLost)
	f.want("Complete", c.Complete(f.Context()), nil)
	outlast(brief)
	f.want("a duplicate", f.state(), store.ErrDone)
}

func renewalExtendsTheLease(f fixture) {
	// A round in which the machine stalled past a lease proves nothing either
	// way, and is run again with a longer one.
	for lease := 200 * time.Millisecond; ; lease *= 2 {
		f.key.ID += "+"
		claimed := time.Now()
		c := f.claimWith(store.Terms{Lease: lease})
		firstLeaseOver := time.Now().Add(lease)
		time.Sleep(lease / 2)

		renewed := time.Now()
		err := c.Renew(f.Context())
		inTime := time.Since(claimed) < lease-brief
		outlast(time.Until(firstLeaseOver))
		twin := f.state()
		if inTime && time.Since(renewed) < lease-brief {
			f.want("Renew", err, nil)
			f.want("a twin after the first lease", twin, store.ErrRunning)
			outlast(lease)
			f.want("a twin after the renewed lease", f.state(), nil)
			return
		}
	}
}
