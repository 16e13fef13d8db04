package middleware

import (
	"fmt"
	"slices"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel/trace"
)

// Publisher returns p with a span for each message, whose trace goes into the
// message's metadata. The span's parent is the one in the message's context, or
// else the one that the metadata already names.
//
// Backstop's router wraps a route's publisher by itself. Call this for a
// publisher that is used outside handlers, or given to a stock router.
func (t Tracing) Publisher(p message.Publisher) message.Publisher {
	if _, traced := p.(*tracedPublisher); traced || p == nil {
		return p
	}
	traced := &tracedPublisher{Publisher: p, telemetry: newTelemetry(t), system: systemOf(fmt.Sprintf("%T", p))}
	traced.addresser, _ = p.(addresser)
	return traced
}

// addresser is a publisher that knows where a topic leads, as adapters' do.
type addresser interface {
	Destination(topic string) (system, destination, routingKey string)
}

type tracedPublisher struct {
	message.Publisher
	*telemetry
	addresser addresser
	system    string
}

func (p *tracedPublisher) Destination(topic string) (system, destination, routingKey string) {
	if p.addresser != nil {
		return p.addresser.Destination(topic)
	}
	return p.system, topic, ""
}

func (p *tracedPublisher) Publish(topic string, msgs ...*message.Message) error {
	if len(msgs) == 0 || slices.Contains(msgs, nil) {
		return p.Publisher.Publish(topic, msgs...)
	}
	system, destination, routingKey := p.Destination(topic)
	op := p.operation(send, system, destination, "")
	var recording []trace.Span
	for _, msg := range msgs {
		ctx := msg.Context()
		if !trace.SpanContextFromContext(ctx).IsValid() {
			ctx = p.propagator.Extract(ctx, carrier(msg.Metadata))
		}
		ctx, span := p.tracer.Start(ctx, op.spanName, op.spanOptions...)
		if span.IsRecording() {
			describe(span, system, routingKey, msg)
			recording = append(recording, span)
		}
		p.inject(ctx, msg)
	}

	ctx, start := msgs[0].Context(), time.Now()
	err := p.Publisher.Publish(topic, msgs...)
	add, record := op.add, op.record
	if err != nil {
		kind := errorType(err)
		failed := op.with(kind)
		add, record = append(add[:0:0], failed), append(record[:0:0], failed)
		for _, span := range recording {
			markFailed(span, kind, err)
		}
	}
	p.sent.Add(ctx, int64(len(msgs)), add...)
	p.sendDuration.Record(ctx, time.Since(start).Seconds(), record...)
	for _, span := range recording {
		span.End()
	}
	return err
}
