package memory

import "time"

// alarm is a timer that keeps the earliest time it is set to. It may ring for
// something that has gone since, so whoever hears it looks, and sets it again.
// The server's lock guards it.
type alarm struct {
	timer *time.Timer
	at    time.Time
}

// set has ring called, under the server's lock, at the given time or sooner.
func (a *alarm) set(s *server, at time.Time, ring func()) {
	if a.timer != nil && !at.Before(a.at) {
		return
	}
	a.stop()
	a.at = at
	a.timer = time.AfterFunc(at.Sub(s.now), func() {
		s.update(func() {
			a.stop()
			ring()
		})
	})
}

func (a *alarm) stop() {
	if a.timer != nil {
		a.timer.Stop()
		a.timer = nil
	}
}
