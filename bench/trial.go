package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"runtime/pprof"
	"sync/atomic"
	"time"
)

// envJob makes the program run one trial. A process for each keeps one
// contender's heap, goroutines and CPU time out of the next one's figures.
const envJob = "BACKSTOP_BENCH_JOB"

// job tells a trial's process what to do.
type job struct {
	Workload, Contender string
	Messages            int
	Servers             endpoints
	// Prefetch, if set, replaces the peers'.
	Prefetch int
	// Linger is how long a peer stays connected after its last message, off the
	// clock: a quorum queue loses the acks that come just before a channel closes.
	Linger time.Duration
	// Profile is the file for a CPU profile, if any.
	Profile string
}

// trial is one run of one contender. Any error ends its process.
type trial struct {
	job
	*tally
	ctx     context.Context
	figures figures
}

// runAsTrial reports whether this process was started for a trial, now done.
func runAsTrial() bool {
	text := os.Getenv(envJob)
	if text == "" {
		return false
	}
	t := &trial{ctx: context.Background(), figures: figures{}}
	check(json.Unmarshal([]byte(text), &t.job))
	w := must(choose([]string{t.Workload}, []string{t.Contender}))[0]
	warmUp := t.Messages / 10
	if w.cold {
		warmUp = 1
	}
	t.tally = newTally(t.Messages, warmUp, func() usage { return readUsage(t.Servers.BrokerPID) })
	go t.watch()
	if t.Profile != "" {
		file := must(os.Create(t.Profile))
		defer func() { check(file.Close()) }()
		check(pprof.StartCPUProfile(file))
		defer pprof.StopCPUProfile()
	}

	w.contenders[0].run(t)

	check(t.verify())
	t.end.since(t.start, t.Messages-warmUp, t.figures)
	check(json.NewEncoder(os.Stdout).Encode(t.figures))
	return true
}

// watch ends a trial that has stopped making progress.
func (t *trial) watch() {
	for last := int64(-1); last != t.count.Load(); time.Sleep(patience) {
		last = t.count.Load()
	}
	log.Fatalf("stalled after %d of %d messages", t.count.Load(), t.Messages)
}

// The handlers that all contenders share.

func (t *trial) nothing(id string) error {
	t.handled(numberOf(id))
	return nil
}

const handlerCost = 5 * time.Millisecond

func (t *trial) sleep(id string) error {
	time.Sleep(handlerCost)
	return t.nothing(id)
}

func (t *trial) charge(_ context.Context, o order) (charged, error) {
	return charged{OrderID: o.ID}, t.nothing(o.ID)
}

const (
	failEvery = 10
	retryWait = time.Second
)

var errFlaky = errors.New("the gateway is busy")

// flaky returns a handler that fails the first attempt at every tenth message,
// and insists that the second is not early.
func (t *trial) flaky() func(id string) error {
	failedAt := make([]atomic.Pointer[time.Time], t.Messages/failEvery)
	return func(id string) error {
		if n := numberOf(id); n%failEvery == failEvery-1 {
			at, now := &failedAt[n/failEvery], time.Now()
			if at.CompareAndSwap(nil, &now) {
				return errFlaky
			}
			// The broker's clock counts whole milliseconds.
			if waited := now.Sub(*at.Load()); waited < retryWait-time.Millisecond {
				log.Fatalf("message %d was retried after only %v", n, waited)
			}
		}
		return t.nothing(id)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
