package main

import (
	"context"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/trace"
)

// backstopSampling records every metric, and sends a share of the traces by OTLP.
// The batcher blocks where it would drop spans, so that each one is paid for.
func backstopSampling(share float64) func(*trial) {
	return func(t *trial) {
		exporter := &countingExporter{SpanExporter: must(otlptracehttp.New(t.ctx, otlptracehttp.WithEndpointURL(t.Servers.Collector+"/v1/traces")))}
		provider := trace.NewTracerProvider(
			trace.WithSampler(trace.ParentBased(trace.TraceIDRatioBased(share))),
			trace.WithBatcher(exporter, trace.WithBlocking()),
		)
		otel.SetErrorHandler(otel.ErrorHandlerFunc(check))
		otel.SetTracerProvider(provider)
		otel.SetMeterProvider(metric.NewMeterProvider(metric.WithReader(metric.NewManualReader())))
		backstopEmpty(t)
		check(provider.Shutdown(t.ctx))
		if spans := exporter.spans.Load(); share == 1 && spans < int64(t.Messages) {
			log.Fatalf("exported %d spans for %d messages", spans, t.Messages)
		}
	}
}

type countingExporter struct {
	trace.SpanExporter
	spans atomic.Int64
}

func (e *countingExporter) ExportSpans(ctx context.Context, spans []trace.ReadOnlySpan) error {
	e.spans.Add(int64(len(spans)))
	return e.SpanExporter.ExportSpans(ctx, spans)
}

// startCollector takes spans on loopback, and throws them away.
func startCollector() *httptest.Server {
	return httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body) // The exporter reports a broken request.
	}))
}
