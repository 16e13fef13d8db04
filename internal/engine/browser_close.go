package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/backstop/backstop/broker"
)

func (b *browser) Remove(receipt uint64) {
	b.removed++
	b.channel.Ack(receipt)
}

// Close leaves the last consumer to end with the channel. Cancelled earlier, it
// would let a second reader find the queue both free and empty.
func (b *browser) Close(ctx context.Context) error {
	if b.channel == nil {
		return nil
	}
	// A quorum queue puts what it takes back behind what it took back before. To
	// keep the order, a reading that stops early must hold all of those too.
	for b.handedBack {
		if _, _, err := b.Next(ctx); err != nil {
			break
		}
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), b.engine.config.PublishTimeout)
	defer cancel()
	var err error
	if b.channel.Context().Err() != nil {
		err = b.lost()
	}
	if err = errors.Join(err, b.channel.Close(ctx)); err == nil {
		// So that the caller's next reading does not meet this one.
		_, _ = b.engine.awaitConsumers(ctx, b.queue, b.others, closeTimeout)
	}
	b.channel, b.read = nil, b.total
	if err != nil && b.removed > 0 {
		return fmt.Errorf("%w: some of the %d messages that were removed may be back in queue %q: %w", broker.ErrIncomplete, b.removed, b.queue, err)
	}
	return nil
}
