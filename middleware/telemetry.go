package middleware

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/ThreeDotsLabs/watermill/message"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/router"
)

const (
	instrumentation = "github.com/backstop/backstop/middleware"
	unknownSystem   = "watermill"

	process = "process"
	send    = "send"

	routeKey     attribute.Key = "backstop.route"
	attemptKey   attribute.Key = "backstop.attempt"
	outcomeKey   attribute.Key = "backstop.outcome"
	reasonKey    attribute.Key = "backstop.reason"
	delayKey     attribute.Key = "backstop.delay"
	duplicateKey attribute.Key = "backstop.duplicate"
	errorTypeKey attribute.Key = "error.type"
)

// telemetry holds the instruments of one route or one publisher.
type telemetry struct {
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator

	processDuration, sendDuration metric.Float64Histogram
	consumed, sent                metric.Int64Counter
	retries, postponements, parks metric.Int64Counter
	duplicates, withoutKey, trips metric.Int64Counter

	last atomic.Pointer[operation]
}

func newTelemetry(config Tracing) *telemetry {
	if config.TracerProvider == nil {
		config.TracerProvider = otel.GetTracerProvider()
	}
	if config.MeterProvider == nil {
		config.MeterProvider = otel.GetMeterProvider()
	}
	meter := config.MeterProvider.Meter(instrumentation)
	// An instrument that comes with an error is still safe to use.
	counter := func(name, description string) metric.Int64Counter {
		c, err := meter.Int64Counter(name, metric.WithUnit("{message}"), metric.WithDescription(description))
		if err != nil {
			otel.Handle(err)
		}
		return c
	}
	seconds := func(name, description string) metric.Float64Histogram {
		h, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description),
			metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10))
		if err != nil {
			otel.Handle(err)
		}
		return h
	}
	return &telemetry{
		tracer:          config.TracerProvider.Tracer(instrumentation),
		propagator:      config.propagator(),
		processDuration: seconds("messaging.process.duration", "Time taken to handle a delivery."),
		sendDuration:    seconds("messaging.client.operation.duration", "Time taken by a call to publish."),
		consumed:        counter("messaging.client.consumed.messages", "Deliveries that reached the route."),
		sent:            counter("messaging.client.sent.messages", "Messages given to the publisher."),
		retries:         counter("backstop.retries", "Failed attempts that were granted another."),
		postponements:   counter("backstop.postponements", "Messages put off with no attempt spent."),
		parks:           counter("backstop.parks", "Messages given up on."),
		duplicates:      counter("backstop.duplicates", "Messages whose key was done or running."),
		trips:           counter("backstop.breaker.trips", "Messages whose failure opened the breaker."),
		withoutKey:      counter("backstop.unguarded", "Messages handled with no idempotency key."),
	}
}

// measuring asks each instrument of a route, since a view may drop any of them.
func (t *telemetry) measuring(ctx context.Context) bool {
	return t.processDuration.Enabled(ctx) || t.consumed.Enabled(ctx) || t.retries.Enabled(ctx) ||
		t.postponements.Enabled(ctx) || t.parks.Enabled(ctx) || t.duplicates.Enabled(ctx) ||
		t.withoutKey.Enabled(ctx) || t.trips.Enabled(ctx)
}

// operation holds what is the same for every message to or from one destination.
type operation struct {
	system, destination, route string

	spanName    string
	spanOptions []trace.SpanStartOption
	attributes  []attribute.KeyValue
	add         []metric.AddOption
	record      []metric.RecordOption
}

// operation remembers only the last one: a route has a single destination, and
// the topics of a publisher are without bound.
func (t *telemetry) operation(name, system, destination, route string) *operation {
	if op := t.last.Load(); op != nil && op.destination == destination && op.system == system && op.route == route {
		return op
	}
	op := &operation{system: system, destination: destination, route: route, spanName: name}
	op.attributes = []attribute.KeyValue{
		attribute.String("messaging.system", system),
		attribute.String("messaging.operation.name", name),
		attribute.String("messaging.operation.type", name),
	}
	if destination != "" {
		op.spanName += " " + destination
		op.attributes = append(op.attributes, attribute.String("messaging.destination.name", destination))
	}
	if route != "" {
		op.attributes = append(op.attributes, routeKey.String(route))
	}
	kind := trace.SpanKindConsumer
	if name == send {
		kind = trace.SpanKindProducer
	}
	op.spanOptions = []trace.SpanStartOption{trace.WithSpanKind(kind), trace.WithAttributes(op.attributes...)}
	set := op.with()
	op.add, op.record = []metric.AddOption{set}, []metric.RecordOption{set}
	t.last.Store(op)
	return op
}

func (op *operation) with(more ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(append(more, op.attributes...)...))
}

// describe adds what is particular to one message, and too varied for a metric.
func describe(span trace.Span, system, routingKey string, msg *message.Message) {
	attributes := append(make([]attribute.KeyValue, 0, 4), attribute.Int("messaging.message.body.size", len(msg.Payload)))
	add := func(key, value string) {
		if value != "" {
			attributes = append(attributes, attribute.String(key, valid(value)))
		}
	}
	add("messaging.message.id", msg.UUID)
	add("messaging.message.conversation_id", msg.Metadata[broker.CorrelationIDKey])
	if system == "rabbitmq" || system == "memory" {
		add("messaging.rabbitmq.destination.routing_key", routingKey)
	}
	span.SetAttributes(attributes...)
}

// valid keeps one message's stray bytes from failing the export of a whole batch.
func valid(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// errorType names err's kind in a few stable words, and never by its text.
func errorType(err error) attribute.KeyValue {
	switch {
	case As[*router.PanicError](err):
		return errorTypeKey.String("panic")
	case errors.Is(err, context.DeadlineExceeded):
		return errorTypeKey.String("timeout")
	case errors.Is(err, context.Canceled):
		return errorTypeKey.String("canceled")
	}
	for ; err != nil; err = errors.Unwrap(err) {
		name := fmt.Sprintf("%T", err)
		if pkg := systemOf(name); pkg != "fmt" && pkg != "errors" && pkg != "router" {
			return errorTypeKey.String(name)
		}
	}
	return errorTypeKey.String("_OTHER")
}

// systemOf returns the package in a type's name, such as "*kafka.Publisher".
func systemOf(typeName string) string {
	pkg, _, _ := strings.Cut(strings.TrimPrefix(typeName, "*"), ".")
	return pkg
}
