package amqpx

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// leastLaneAge keeps a full queue from having channels opened all the time.
	leastLaneAge = time.Second
	// longestHandover is how long publishes wait for those on a retired lane, which
	// they would otherwise overtake.
	longestHandover = time.Second
)

var errRetired = errors.New("the lane was retired")

// retirement is a lane's way out.
type retirement struct {
	opened              time.Time
	retired, closedByUs atomic.Bool
	// vacated is closed when another lane may take over.
	vacated chan struct{}
}

// retire makes way for a new channel after a nack. On RabbitMQ 3.10, a channel
// whose first publish to a quorum queue met a dead leader goes on nacking until
// that node is back.
func (l *lane) retire() {
	if time.Since(l.opened) < leastLaneAge || l.retired.Swap(true) {
		return
	}
	l.mu.Lock()
	flights := slices.Clone(l.flights)
	l.mu.Unlock()
	vacate := sync.OnceFunc(func() { close(l.vacated) })
	timer := time.AfterFunc(longestHandover, vacate)
	go func() {
		for _, f := range flights {
			<-f.confirm.Done()
		}
		timer.Stop()
		vacate()
		if !l.ch.IsClosed() {
			l.closedByUs.Store(true)
			l.ch.Close()
		}
	}()
}
