package router

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
)

// Item is one message of a [Batch].
type Item[T any] struct {
	Value T

	call *call
	err  error
}

// Context is the message's own, for [Delivery], [Emit] and its span.
func (i *Item[T]) Context() context.Context { return i.call }

// Fail makes err the result of this message alone.
func (i *Item[T]) Fail(err error) { i.err = err }

// Batch makes a handler that is called with up to size messages, at most wait
// after the first of them arrived if a worker is free.
//
// Each message goes through the middleware by itself, so duplicates and
// undecodable bodies are left out, and a timeout covers the wait. The error that
// fn returns is the result of every item that it did not fail. If it panics, it is
// called again for each item alone. Its context ends when all of the items' have.
func Batch[T any](size int, wait time.Duration, fn func(context.Context, []*Item[T]) error) Handler {
	if fn == nil {
		return Handler{}
	}
	return Handler{batch: max(size, 1), bind: func(b binding) (handleFunc, []error) {
		errs := checkType[T](b.codec)
		if size < 1 || wait <= 0 {
			errs = append(errs, fmt.Errorf("its Batch has size %d and wait %v: both must be positive", size, wait))
		}
		decode := decoder[T](b.codec)
		g := &gatherer[T]{route: b.runner, size: size, wait: wait, fn: fn, workers: make(chan struct{}, max(b.Workers, 1))}
		return func(c *call, m *message.Message) error {
			value, err := decode(m)
			if err != nil {
				return err
			}
			item := &Item[T]{Value: value, call: c}
			if c.record.Alone {
				g.run([]*Item[T]{item})
			} else {
				g.join(item)
			}
			return item.err
		}, errs
	}}
}

// gatherer forms batches. The goroutine of a batch's first message runs it.
type gatherer[T any] struct {
	route   *runner
	size    int
	wait    time.Duration
	fn      func(context.Context, []*Item[T]) error
	workers chan struct{}

	mu      sync.Mutex
	filling *batch[T]
}

type batch[T any] struct {
	items      []*Item[T]
	full, done chan struct{}
}

// join returns when the item has its result.
func (g *gatherer[T]) join(item *Item[T]) {
	g.mu.Lock()
	b := g.filling
	first := b == nil
	if first {
		b = &batch[T]{full: make(chan struct{}), done: make(chan struct{})}
		g.filling = b
	}
	if b.items = append(b.items, item); len(b.items) == g.size {
		g.filling = nil
		close(b.full)
	}
	g.mu.Unlock()
	if !first {
		<-b.done
		return
	}

	defer close(b.done)
	select {
	case <-b.full:
	case <-time.After(g.wait):
	case <-g.route.draining.Done():
	}
	g.workers <- struct{}{}
	defer func() { <-g.workers }()
	g.mu.Lock()
	if g.filling == b {
		g.filling = nil
	}
	g.mu.Unlock()
	g.run(b.items)
}

var errUnfinished = errors.New("the batch handler did not return")

func (g *gatherer[T]) run(items []*Item[T]) {
	items = slices.DeleteFunc(items, func(item *Item[T]) bool {
		item.err, item.call.followUps = item.call.Err(), nil
		return item.err != nil
	})
	if len(items) == 0 {
		return
	}
	err := errUnfinished
	// Deferred, so that not even runtime.Goexit passes an item off as handled.
	defer func() {
		for _, item := range items {
			if item.err == nil {
				item.err = err
			}
		}
	}()
	err = g.call(items)
	if _, panicked := errors.AsType[*PanicError](err); panicked && len(items) > 1 {
		for _, item := range items {
			g.run([]*Item[T]{item})
		}
		err = nil
	}
}

func (g *gatherer[T]) call(items []*Item[T]) (err error) {
	ctx, cancel := context.WithCancelCause(g.route.handling)
	defer cancel(nil)
	var live atomic.Int64
	live.Store(int64(len(items)))
	for _, item := range items {
		stop := context.AfterFunc(item.call.Context, func() {
			if live.Add(-1) == 0 {
				cancel(context.Cause(item.call))
			}
		})
		defer stop()
	}
	defer catch(&err)
	// fn may sort or cut its slice.
	return g.fn(ctx, slices.Clone(items))
}
