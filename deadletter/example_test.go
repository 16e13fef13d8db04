package deadletter_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/memory"
	"github.com/backstop/backstop/deadletter"
)

// parkedOrders returns a dead-letter queue that holds three messages. In a service
// the broker would come from amqpx.Dial.
func parkedOrders(ctx context.Context) (q deadletter.Queue, stop func()) {
	b := memory.New(broker.Topology{Queues: []broker.Queue{{Name: "orders"}}})
	q = deadletter.Queue{Broker: b, Name: "orders.failed"}
	const export = `
{"version":1,"body":"{\"cents\":900}","headers":{"x-failure-queue":"orders","x-failure-reason":"exhausted","x-failure-error":"order A-1: gateway is down"}}
{"version":1,"body":"{\"cents\":-50}","headers":{"x-failure-queue":"orders","x-failure-reason":"permanent","x-failure-error":"amount -50 is negative"}}
{"version":1,"body":"{\"cents\":700}","headers":{"x-failure-queue":"orders","x-failure-reason":"exhausted","x-failure-error":"order A-3: gateway is down"}}`
	if _, err := q.Import(ctx, deadletter.Filter{}, strings.NewReader(export)); err != nil {
		log.Fatal(err)
	}
	return q, func() { b.Close() }
}

func Example() {
	ctx := context.Background()
	q, stop := parkedOrders(ctx)
	defer stop()

	causes, _, err := q.Group(ctx, deadletter.Filter{})
	if err != nil {
		panic(err)
	}
	for _, c := range causes {
		fmt.Println(c.Count, c.Reason, c.Error)
	}

	report, err := q.Replay(ctx, deadletter.Filter{Causes: []string{causes[0].Key}}, deadletter.ReplayConfig{})
	fmt.Println("replayed", report.Done, "of", report.Total, err)
	// Output:
	// 2 exhausted order #: gateway is down
	// 1 permanent amount # is negative
	// replayed 2 of 3 <nil>
}

func ExampleQueue_Edit() {
	ctx := context.Background()
	q, stop := parkedOrders(ctx)
	defer stop()

	m, err := q.Find(ctx, deadletter.Filter{Error: "negative"})
	if err != nil {
		panic(err)
	}
	_, err = m.Revise([]byte(`{"cents":50`))
	fmt.Println(err)

	body, err := m.Revise([]byte(`{"cents":50}`))
	if err != nil {
		panic(err)
	}
	fmt.Println(q.Edit(ctx, m.Key(), body))
	// Output:
	// the new body is not valid JSON: line 1: unexpected end of JSON input
	// <nil>
}

func ExampleQueue_Discard() {
	ctx := context.Background()
	q, stop := parkedOrders(ctx)
	defer stop()

	archive, err := os.CreateTemp("", "discarded-*.jsonl")
	if err != nil {
		panic(err)
	}
	defer os.Remove(archive.Name())
	defer archive.Close()

	report, err := q.Discard(ctx, deadletter.Filter{Reasons: []broker.Reason{broker.Permanent}}, archive)
	fmt.Println("discarded", report.Done, "of", report.Total, err)
	// Output: discarded 1 of 3 <nil>
}
