package middleware_test

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/backstop/backstop/middleware"
)

func TestRateLimitSpacesCallsAndSpendsNoAttempts(t *testing.T) {
	for limit, want := range map[middleware.RateLimit][]float64{
		{}:                       {0, 0, 0, 0},
		{PerSecond: 2}:           {0, 0.5, 1, 1.5},
		{PerSecond: 1, Burst: 3}: {0, 0, 0, 1},
	} {
		everywhere(t, func(r *rig) {
			r.consume(script(), r.poison(), middleware.Retry{MaxAttempts: 1}, limit)
			r.send(ids("A", 4)...)
			pass(time.Minute)
			r.wantCalls(want...)
			r.wantNoneParked()
		})
	}
}

func TestVerySlowRateIsKeptByPostponing(t *testing.T) {
	everywhere(t, func(r *rig) {
		r.consume(script(), r.poison(), middleware.Retry{MaxAttempts: 1}, middleware.RateLimit{PerSecond: 1.0 / 3600})
		r.send(ids("A", 4)...)
		pass(4 * time.Hour)
		r.wantAttempts(1, 1, 1, 1)
		for i, c := range r.calls.all() {
			if math.Abs(c.at.Seconds()-float64(i)*3600) > 1 {
				r.Errorf("call %d came after %v", i, c.at)
			}
		}
	})
}

func TestRateLimitDoesNotHoldUpADrain(t *testing.T) {
	oursOnAdapter.run(t, func(r *rig) {
		r.consume(script(), middleware.Retry{MaxAttempts: 1}, middleware.RateLimit{PerSecond: 0.5})
		r.send(ids("A", 20)...)
		pass(time.Second)
		r.stop()
		if took := time.Since(r.began) - time.Second; took > 0 {
			r.Errorf("the drain took %v", took)
		}
		r.wantCalls(0)

		r.consume(script())
		pass(time.Minute)
		r.wantAttempts(slices.Repeat([]int{1}, 20)...)
		r.wantNoneParked()
	})
}
