package brokertest

import (
	"testing"

	"github.com/backstop/backstop/broker/brokertest/internal/conformance"
)

// Suite is the conformance suite that the in-memory broker and RabbitMQ both
// pass: routing, queues, verdicts, waits, parking, pauses and crashes. Run it
// against a server to learn whether its version and policies keep to the same.
type Suite struct {
	// Open returns a broker with nothing declared on it, such as one on a fresh
	// vhost. It is called for each case, from several goroutines. The suite
	// closes the broker.
	Open func(t *testing.T) Broker
	// Synctest runs each case on the clock of testing/synctest, which suits only
	// a broker that does no I/O.
	Synctest bool
}

// Run runs the cases as subtests of t.
func (s Suite) Run(t *testing.T) {
	conformance.Run(t, func(t *testing.T) conformance.Broker { return s.Open(t) }, s.Synctest)
}
