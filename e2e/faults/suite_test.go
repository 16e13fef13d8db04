package faults

import (
	"regexp"
	"slices"
	"testing"
	"time"
)

// shortWave is how many orders a fault gets in the short form.
const shortWave = 300

// calm comes first in every run. It uses the wait queues, and so sets them up.
var calm = fault{name: "no fault", strike: func(*rig) {}}

var (
	// Those that replace the process come first, so that one process lives through
	// all the others and its memory can be watched.
	processFaults = []fault{consumerKilled, pausedShutdown}
	redisFaults   = []fault{redisRestarted, redisFrozen}
	networkFaults = []fault{connectionsCut, connectionsFrozen, publishesSwallowed}
	brokerFaults  = []fault{brokerKilled, brokerKilledUnderSchedule, memoryAlarm, consumerTimeout}

	everyFault = slices.Concat(processFaults, redisFaults, []fault{redisLate, gatewayDown}, networkFaults, ownedDeletions, foreignEventDeletions, brokerFaults)
)

// endless is a lease that no test outlasts: a key that is not released blocks its
// order for good.
const endless = time.Hour

// chosen is calm, and those of the faults that the -fault flag lets through.
func chosen(t *testing.T, faults []fault) []fault {
	pattern, err := regexp.Compile(*faultPattern)
	check(t, err)
	faults = slices.DeleteFunc(slices.Clone(faults), func(f fault) bool { return !pattern.MatchString(f.name) })
	if len(faults) == 0 && !pattern.MatchString(calm.name) {
		t.Skip("-fault matches none of its faults")
	}
	return slices.Insert(faults, 0, calm)
}

func short(t *testing.T, c *cluster, config shopConfig, faults ...fault) {
	faults = chosen(t, faults)
	newRig(t, c, config).run(shortWave*len(faults), faults...)
}

// burst is the long form. Its lease is the default.
func burst(t *testing.T, c *cluster, faults ...fault) {
	faults = chosen(t, faults)
	newRig(t, c, shopConfig{}).run(*longOrders, faults...)
}

func TestOneNodeLosesNothing(t *testing.T) {
	t.Parallel()
	c := oneNode(t)
	t.Run("orders", func(t *testing.T) {
		if *longOrders > 0 {
			burst(t, c, everyFault...)
			return
		}
		short(t, c, shopConfig{Lease: endless}, brokerFaults...)
	})
	t.Run("transfers", func(t *testing.T) { balancesStayExact(t, c) })
}

func TestThreeNodesLoseNothing(t *testing.T) {
	t.Parallel()
	c := threeNodes(t)
	if *longOrders > 0 {
		burst(t, c, append(slices.Clone(everyFault), leaderKilled)...)
		return
	}
	short(t, c, shopConfig{Lease: endless}, leaderKilled)
	publishOutlivesADeadLeader(t, c)
}

// These faults stay within a vhost, so they share a broker and run side by side.
func TestServiceLosesNothing(t *testing.T) {
	t.Parallel()
	c := oneNode(t)
	beside := func(name string, scenario func(*testing.T)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario(t)
		})
	}
	through := func(name string, config shopConfig, faults ...fault) {
		beside(name, func(t *testing.T) { short(t, c, config, faults...) })
	}
	beside("five deadly orders", func(t *testing.T) { onlyDeadlyOrdersAreParked(t, c, 5, false) })
	beside("five deadly orders on a classic queue", func(t *testing.T) { onlyDeadlyOrdersAreParked(t, c, 5, true) })
	beside("one deadly order", func(t *testing.T) { onlyDeadlyOrdersAreParked(t, c, 1, false) })
	beside("one deadly order on a classic queue", func(t *testing.T) { onlyDeadlyOrdersAreParked(t, c, 1, true) })
	through("network", shopConfig{Lease: endless}, networkFaults...)
	through("deleted queues", shopConfig{Lease: endless}, ownedDeletions[:3]...)
	through("deleted exchanges", shopConfig{Lease: endless}, ownedDeletions[3:]...)
	through("foreign objects", shopConfig{Lease: endless, Foreign: true}, slices.Concat(foreignEventDeletions, foreignDeletions)...)
	through("redis down", shopConfig{Lease: 2 * time.Second}, redisFaults...)
	through("kills", shopConfig{Lease: 5 * time.Second}, consumerKilled)
	through("pauses", shopConfig{Lease: endless}, redisLate, gatewayDown, pausedShutdown)
	beside("order", func(t *testing.T) { keysKeepTheirOrder(t, c, false) })
	beside("order on a classic queue", func(t *testing.T) { keysKeepTheirOrder(t, c, true) })
	beside("deadlines", func(t *testing.T) { brokerCallsHeedTheirContexts(t, c) })
}

// crashLimit is the most crashes that one deadly order may cause.
const crashLimit = 10

func onlyDeadlyOrdersAreParked(t *testing.T, c *cluster, n int, classic bool) {
	r := newRig(t, c, shopConfig{Lease: 500 * time.Millisecond, Classic: classic})
	r.run(shortWave, fault{name: "deadly orders", repeats: anyRepeats, strike: func(r *rig) {
		// Queued together, the deadly share their prefetch with the most innocents.
		r.tell("/pause")
		r.send(r.quota, func(i int) card {
			if i >= 100 && i < 100+7*n && i%7 == 0 {
				return deadly
			}
			return good
		})
		r.producer.awaitConfirms()
		r.ask("/resume") // The shop may die before it answers.
	}})
	crashes := r.shop.crashCount()
	t.Logf("%d crashes", crashes)
	if parked := r.ledger.balance(0, shortWave).parked; parked != n || crashes > n*crashLimit {
		t.Errorf("%d of %d deadly orders were parked, after %d crashes; the limit is %d", parked, n, crashes, n*crashLimit)
	}
}
