package deadletter

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/backstop/backstop/broker"
)

// A batch shares one wait for the broker or the disk. Its size is also the most
// that the death of the process can duplicate, besides acks that are on their way.
const (
	batchMessages = 1000
	batchBytes    = 8 << 20
)

type batch struct {
	size     int
	flush    func([]Message) error
	messages []Message
	bytes    int
}

func (b *batch) add(m Message) error {
	b.messages = append(b.messages, m)
	b.bytes += len(m.Body)
	if len(b.messages) < b.size && b.bytes < batchBytes {
		return nil
	}
	return b.finish()
}

func (b *batch) finish() error {
	messages := b.messages
	b.messages, b.bytes = nil, 0
	if len(messages) == 0 {
		return nil
	}
	return b.flush(messages)
}

// inBatches passes the matching messages to flush, which removes them.
func (r *reading) inBatches(ctx context.Context, f Filter, size int, flush func([]Message) error) error {
	b := batch{size: size, flush: func(messages []Message) error {
		defer func() { r.queue.progress(r.Report) }()
		return flush(messages)
	}}
	err := r.each(ctx, f, b.add)
	// With the channel lost, the last batch could be copied but not removed.
	if ctx.Err() != nil || errors.Is(err, broker.ErrUnavailable) {
		return err
	}
	return errors.Join(err, b.finish())
}

// problems keeps the first few distinct reasons for which messages failed.
type problems struct {
	kinds []string
	first []error
}

func (p *problems) add(m Message, err error) {
	const most = 5
	if len(p.kinds) == most {
		return
	}
	if kind := mask(err.Error(), m.ID); !slices.Contains(p.kinds, kind) {
		p.kinds = append(p.kinds, kind)
		p.first = append(p.first, fmt.Errorf("message %s: %w", m.Key(), err))
	}
}

func (p *problems) err(count int, fate string) error {
	if count == 0 {
		return nil
	}
	return fmt.Errorf("%w: %d %s, such as\n%w", ErrPartial, count, fate, errors.Join(p.first...))
}

// outage reports whether err would meet the next message too.
func outage(err error) bool {
	return errors.Is(err, broker.ErrUnavailable) || errors.Is(err, broker.ErrClosed) || errors.Is(err, context.DeadlineExceeded)
}
