package broker

import (
	"context"
	"errors"
)

// DeadLetters is the access to parked messages that package deadletter needs.
// The Brokers of amqpx and memory have it, for any queue, whether or not it is
// in their topology.
type DeadLetters interface {
	// Inspect tells how full a queue is, without touching a message.
	Inspect(ctx context.Context, queue string) (QueueState, error)
	// Browse starts to read the messages that the queue holds now. It fails with
	// [ErrBusy] or [ErrDeliveryLimit] unless config allows for them.
	Browse(ctx context.Context, queue string, config BrowseConfig) (Browser, error)
	// Forward publishes envelopes as they are, in order, and returns an error for
	// each. That is nil only if the broker confirmed and routed the envelope.
	Forward(ctx context.Context, envelopes []Envelope) []error
}

// QueueState is what a broker tells of a queue.
type QueueState struct {
	// Ready leaves out the messages that consumers hold.
	Ready     int
	Consumers int
}

// BrowseConfig says which risks a [Browser] may take. The zero value takes none.
type BrowseConfig struct {
	// Force reads a queue whose delivery limit may be finite.
	Force bool
	// Shared reads a queue that has consumers. What they hold goes unseen, so
	// such a reading ends in [ErrIncomplete].
	Shared bool
	// Newcomer, if set, recognises messages that arrived after the reading began,
	// which a priority can move to the front. They are passed over.
	Newcomer func(Envelope) bool
	// Removing says that many messages may be removed, and makes that fast. If such
	// a reading loses its connection, the rest may come back in another order.
	Removing bool
}

// Browser holds the messages that it has read until it is closed. It is for one
// goroutine.
type Browser interface {
	// Len is the number of messages that were ready when the reading began.
	Len() int
	// Next returns the next message, and a receipt for Remove. After Len messages
	// it returns io.EOF, whatever has arrived since. If it cannot get that far,
	// its error wraps [ErrIncomplete].
	Next(ctx context.Context) (e Envelope, receipt uint64, err error)
	// Remove takes a message out of the queue for good.
	Remove(receipt uint64)
	// Close hands back, in order, what was not removed. After an error, messages
	// that were removed may be in the queue still.
	Close(ctx context.Context) error
}

// The errors of reading a queue. Test for them with errors.Is.
var (
	// ErrBusy means that somebody else holds the queue's messages.
	ErrBusy = errors.New("the queue is being read")
	// ErrDeliveryLimit means that looking could destroy messages: the broker
	// counts each look as a delivery, and drops a message at the queue's limit.
	ErrDeliveryLimit = errors.New("looking could drop messages")
	// ErrIncomplete means that only a part of the messages was read.
	ErrIncomplete = errors.New("incomplete")
)
