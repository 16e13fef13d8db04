package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/internal/wait"
	"github.com/backstop/backstop/internal/wire"
)

// busyPatience is how long Browse waits for a queue's consumers to leave. The
// broker takes a moment to notice that the last reader has.
const busyPatience = time.Second

// Inspect implements [broker.DeadLetters].
func (e *Engine) Inspect(ctx context.Context, queue string) (broker.QueueState, error) {
	if queue == "" || len(queue) > 255 {
		return broker.QueueState{}, fmt.Errorf("queue %.64q: %w: a name has 1 to 255 bytes", queue, broker.ErrNotFound)
	}
	ctx, cancel := context.WithTimeout(ctx, e.config.PublishTimeout)
	defer cancel()
	depth, err := e.transport.InspectQueue(ctx, queue)
	if err != nil {
		return broker.QueueState{}, fmt.Errorf("queue %q: %w", queue, err)
	}
	return broker.QueueState(depth), nil
}

// Browse implements [broker.DeadLetters].
func (e *Engine) Browse(ctx context.Context, queue string, config broker.BrowseConfig) (broker.Browser, error) {
	setup, cancel := context.WithTimeout(ctx, e.config.PublishTimeout)
	defer cancel()
	patience := busyPatience
	if config.Shared {
		patience = 0
	}
	state, err := e.awaitConsumers(setup, queue, 0, patience)
	if err != nil {
		return nil, err
	}
	if state.Consumers > 0 && !config.Shared {
		return nil, busy(queue)
	}
	b := &browser{engine: e, queue: queue, total: state.Ready, others: state.Consumers, newcomer: config.Newcomer, removing: config.Removing}
	if b.total == 0 {
		return b, nil
	}
	if !config.Force {
		if err := e.checkDeliveryLimit(setup, queue); err != nil {
			return nil, err
		}
	}
	if err := b.start(setup, config.Shared); err != nil {
		closing, cancel := context.WithTimeout(context.WithoutCancel(ctx), closeTimeout)
		defer cancel()
		return nil, errors.Join(err, b.Close(closing))
	}
	return b, nil
}

func busy(queue string) error {
	return fmt.Errorf("%w: another operator or a consumer holds the messages of %q, which would seem to be missing: try again when they are done", broker.ErrBusy, queue)
}

// awaitConsumers waits a while for the queue to have no more than so many.
func (e *Engine) awaitConsumers(ctx context.Context, queue string, most int, patience time.Duration) (broker.QueueState, error) {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		state, err := e.Inspect(ctx, queue)
		if err != nil || state.Consumers <= most || !time.Now().Before(deadline) || !wait.Sleep(ctx, pause) {
			return state, err
		}
	}
}

// Forward implements [broker.DeadLetters].
func (e *Engine) Forward(ctx context.Context, envelopes []broker.Envelope) []error {
	errs := make([]error, len(envelopes))
	valid := make([]broker.Envelope, 0, len(envelopes))
	places := make([]int, 0, len(envelopes))
	frameMax := e.transport.FrameMax()
	for i, envelope := range envelopes {
		if errs[i] = checkForward(envelope, frameMax); errs[i] == nil {
			valid, places = append(valid, envelope), append(places, i)
		}
	}
	if len(valid) == 0 {
		return errs
	}
	ctx, cancel := context.WithTimeout(ctx, e.config.PublishTimeout)
	defer cancel()
	for i, err := range e.transport.Send(ctx, valid) {
		errs[places[i]] = err
	}
	return errs
}

// checkForward allows the headers all the room that a parked copy may fill, which
// is more than a publish gets, and refuses to cut any.
func checkForward(envelope broker.Envelope, frameMax int) error {
	size := wire.HeaderBytes(&envelope)
	fitted := envelope
	if wire.Fit(&fitted, frameMax); wire.HeaderBytes(&fitted) != size {
		return fmt.Errorf("%w: its headers take %d bytes, too many for the broker to deliver it: drop %.200s",
			broker.ErrInvalid, size, wire.Text(fitted.Headers[wire.CutHeaders]))
	}
	return wire.Check(&envelope, 2*max(frameMax, wire.DefaultFrameMax))
}
