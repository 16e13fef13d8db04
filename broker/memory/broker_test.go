package memory_test

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/memory"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func subscribe(t *testing.T, b *memory.Broker, queue string) <-chan *message.Message {
	t.Helper()
	messages, err := b.Subscribe(t.Context(), queue)
	must(t, err)
	return messages
}

func judge(m *message.Message, v broker.Verdict) {
	broker.DeliveryFrom(m.Context()).Verdict = v
	m.Nack()
}

func one(q broker.Queue) broker.Topology {
	q.Name = "q"
	return broker.Topology{Queues: []broker.Queue{q}}
}

func TestBadTopologyIsReportedByEveryUse(t *testing.T) {
	b := memory.New(one(broker.Queue{Type: "qorum"}))
	m := message.NewMessage("A", nil)
	_, subscribeErr := b.Subscribe(t.Context(), "q")
	_, consumeErr := b.Consume(t.Context(), "q", broker.ConsumeConfig{})
	for use, err := range map[string]error{
		"Health": b.Health(), "Declare": b.Declare(t.Context(), broker.Topology{}), "Subscribe": subscribeErr,
		"Consume": consumeErr, "Publish": b.Publish("q", m), "Exchange": b.Exchange("x").Publish("key", m),
	} {
		var final interface{ Final() bool }
		if !errors.As(err, &final) || !final.Final() || !strings.Contains(err.Error(), `has Type "qorum"`) {
			t.Errorf("%s returned %v, want a final error that names the mistake", use, err)
		}
	}
	must(t, b.Close())
}

func TestOtherPeoplesObjectsExist(t *testing.T) {
	bound := []broker.Binding{{Exchange: "x", Key: "order.*"}}
	topologies := map[string]broker.Topology{"an unlisted exchange": one(broker.Queue{Bindings: bound})}
	for _, mode := range []broker.Mode{broker.Verify, broker.LeaveAlone} {
		for part, q := range map[string]broker.Queue{
			"queue":                {Mode: mode},
			"dead-letter exchange": {DeadLetter: broker.DeadLetter{ExchangeMode: mode}},
			"dead-letter queue":    {DeadLetter: broker.DeadLetter{QueueMode: mode}},
			"private objects":      {Private: broker.Private{Mode: mode}},
			"everything":           {Mode: mode, Private: broker.Private{Mode: mode}, DeadLetter: broker.DeadLetter{ExchangeMode: mode, QueueMode: mode}},
		} {
			q.Bindings = bound
			topology := one(q)
			topology.Exchanges = []broker.Exchange{{Name: "x", Mode: mode}}
			topologies[string(mode)+" "+part] = topology
		}
	}
	for name, topology := range topologies {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				b := open(t, topology)
				must(t, b.Exchange("x").Publish("order.created", message.NewMessage("A", nil)))
				messages := subscribe(t, b, "q")
				judge(<-messages, broker.Verdict{Action: broker.Retry, Delay: time.Hour})
				judge(<-messages, broker.Verdict{Action: broker.Park})
				m := <-subscribe(t, b, "q.failed")
				if f := broker.DeliveryFrom(m.Context()).Failure; f == nil || f.Attempts != 2 {
					t.Errorf("the failure is %+v, want one after 2 attempts", f)
				}
			})
		})
	}
}

func TestRetryOutlastsAFullQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := open(t, one(broker.Queue{MaxLength: 1}))
		c, err := b.Consume(t.Context(), "q", broker.ConsumeConfig{Prefetch: 1})
		must(t, err)
		c.Fetch(1)
		must(t, b.Publish("q", message.NewMessage("A", nil)))
		r := <-c.Deliveries()
		broker.DeliveryFrom(r.Message().Context()).Verdict = broker.Verdict{Action: broker.Retry, Delay: time.Second}
		r.Nack()
		synctest.Wait()
		must(t, b.Publish("q", message.NewMessage("B", nil), message.NewMessage("C", nil)))
		time.Sleep(time.Minute)
		for _, want := range []string{"B", "C", "A"} {
			r := <-c.Deliveries()
			if r.Ack(); r.Message().UUID != want {
				t.Errorf("got %s, want %s", r.Message().UUID, want)
			}
		}
	})
}

func TestConsumerTimeoutTakesADeliveryBack(t *testing.T) {
	for configured, want := range map[time.Duration]time.Duration{0: 30 * time.Minute, time.Minute: time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			b := open(t, one(broker.Queue{ConsumerTimeout: configured}))
			messages := subscribe(t, b, "q")
			must(t, b.Publish("q", message.NewMessage("early", nil)))
			(<-messages).Ack()
			time.Sleep(10 * time.Second)
			must(t, b.Publish("q", message.NewMessage("A", nil)))
			start := time.Now()
			<-(<-messages).Context().Done()
			if got := time.Since(start); got != want {
				t.Errorf("the delivery was taken back after %v, want %v", got, want)
			}
			if d := broker.DeliveryFrom((<-messages).Context()); d.ID != "A" || !d.Redelivered {
				t.Errorf("the next delivery is %+v, want A again", d)
			}
		})
	}
}

func TestLoggerAndMeterProviderAreUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		reader := sdk.NewManualReader()
		b := memory.NewWithConfig(memory.Config{
			Topology: one(broker.Queue{}),
			Logger:   slog.New(slog.NewTextHandler(&log, nil)), MeterProvider: sdk.NewMeterProvider(sdk.WithReader(reader)),
		})
		must(t, b.Publish("q", message.NewMessage("A", nil)))
		messages := subscribe(t, b, "q")
		<-messages
		<-messages // The consumer timeout has passed, which is worth a line.
		var metrics metricdata.ResourceMetrics
		must(t, reader.Collect(t.Context(), &metrics))
		must(t, b.Close())
		if len(metrics.ScopeMetrics) == 0 || !strings.Contains(log.String(), "consumer timeout") {
			t.Errorf("got the metrics %v and the log %q", metrics.ScopeMetrics, log.String())
		}
	})
}
