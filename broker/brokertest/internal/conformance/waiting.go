package conformance

import (
	"time"

	"github.com/backstop/backstop/broker"
)

var waitingCases = []func(*fixture){
	delayBetweenStepsGoesRoundAgain,
	retryWaitsAndSpendsAnAttempt,
	postponementSpendsNoAttempt,
	nackWithoutVerdictRedeliversAfterAPause,
	shortWaitIsNotHeldUpByALongOne,
	retryReachesNoOtherQueue,
	retryCountOfAnotherLibraryIsRead,
	scheduledMessageIsNeverEarly,
	scheduleIsRefusedWhereItCannotBeKept,
}

func delayBetweenStepsGoesRoundAgain(f *fixture) {
	const delay = 3200 * time.Millisecond
	f.declare(broker.Queue{})
	f.publish("A")
	r := f.consume(work, 1)
	first, start := r.next("A"), time.Now()
	first.judge(broker.Verdict{Action: broker.Retry, Delay: delay})
	equal(f, "the attempt", r.next("A").Attempt, 2)
	f.notBefore(start, delay)
}

func retryWaitsAndSpendsAnAttempt(f *fixture) {
	f.declare(broker.Queue{})
	f.publish("A")
	r := f.consume(work, 1)
	j := r.next("A")
	metadata := j.Metadata
	for i, delay := range []time.Duration{0, 250 * time.Millisecond, time.Second} {
		start := time.Now()
		j.judge(broker.Verdict{Action: broker.Retry, Delay: delay})
		j = r.next("A")
		f.notBefore(start, delay)
		equal(f, "the attempt", j.Attempt, i+2)
		equal(f, "the origin", []string{j.Exchange, j.RoutingKey, j.Queue, j.Route}, []string{orders, orderKey, work, routeName})
		equal(f, "the metadata", j.Metadata, metadata)
		equal(f, "redelivered", j.Redelivered, false)
	}
	j.Ack()
	r.close()
	f.wantContents(work)
	f.wantContents(failed)
}

func postponementSpendsNoAttempt(f *fixture) {
	const delay = 300 * time.Millisecond
	f.declare(broker.Queue{Type: broker.Classic})
	f.publish("A")
	r := f.consume(work, 1)
	r.next("A").judge(broker.Verdict{Action: broker.Retry})
	second, start := r.next("A"), time.Now()
	second.judge(broker.Verdict{Action: broker.Postpone, Delay: delay})
	equal(f, "the attempt", r.next("A").Attempt, 2)
	f.notBefore(start, delay)
}

func nackWithoutVerdictRedeliversAfterAPause(f *fixture) {
	// A requeue would count towards the limit, and park the message.
	f.declare(broker.Queue{Arguments: arguments{"x-delivery-limit": 1}})
	f.publish("A")
	r := f.consume(work, 1)
	start := time.Now()
	for range 3 {
		r.next("A").Nack()
	}
	equal(f, "the attempt", r.next("A").Attempt, 1)
	f.notBefore(start, 300*time.Millisecond)
}

func shortWaitIsNotHeldUpByALongOne(f *fixture) {
	f.declare(broker.Queue{})
	f.publish("long", "short")
	r := f.consume(work, 1)
	r.next("long").judge(broker.Verdict{Action: broker.Retry, Delay: 5 * time.Minute})
	r.next("short").judge(broker.Verdict{Action: broker.Retry, Delay: time.Second})
	r.next("short").Ack()
	f.awaitDepth("work.wait.5m", 1, 0)
}

func retryReachesNoOtherQueue(f *fixture) {
	f.declare(broker.Queue{})
	f.must(f.broker.Declare(f.ctx, broker.Topology{Queues: []broker.Queue{
		{Name: "audit", Type: broker.Classic, Bindings: []broker.Binding{{Exchange: orders, Key: "#"}}},
	}}))
	f.publish("A")
	r := f.consume(work, 1)
	r.next("A").judge(broker.Verdict{Action: broker.Retry, Delay: time.Millisecond})
	r.next("A").judge(broker.Verdict{Action: broker.Park})
	f.wantContents(failed, "A")
	f.wantContents("audit", "A")
	f.wantContents("audit.failed")
}

func retryCountOfAnotherLibraryIsRead(f *fixture) {
	f.declare(broker.Queue{Type: broker.Classic, RetryHeader: "x-retry"})
	r := f.consume(work, 1)
	for _, count := range []any{int8(2), int32(2), int64(2), "2", []byte("2")} {
		f.send(broker.Envelope{RoutingKey: work, MessageID: "A", Headers: arguments{"x-retry": count}})
		j := r.next("A")
		equal(f, "the attempt", j.Attempt, 3)
		j.Ack()
	}
}

func scheduledMessageIsNeverEarly(f *fixture) {
	const delay = 1200 * time.Millisecond
	f.declare(broker.Queue{})
	r := f.consume(work, 1)
	days, soon, overdue := order("days"), order("soon"), order("overdue")
	start := time.Now()
	broker.DeliverAfter(days, 72*time.Hour)
	broker.DeliverAt(soon, start.Add(delay))
	broker.DeliverAfter(overdue, -time.Hour)
	f.must(f.broker.Publish(work, overdue))
	r.next("overdue").Ack()
	f.must(f.broker.Publish(work, days, soon))
	j := r.next("soon")
	f.notBefore(start, delay)
	equal(f, "the attempt", j.Attempt, 1)
	equal(f, "the schedule that a follow-up would inherit", j.Metadata[broker.DeliverAtKey], "")
	f.awaitDepth("work.wait.24h", 1, 0)
}

func scheduleIsRefusedWhereItCannotBeKept(f *fixture) {
	f.declare(broker.Queue{Type: broker.Classic})
	m := order("A")
	broker.DeliverAfter(m, time.Hour)
	f.wantError("on an exchange", f.broker.Exchange(orders).Publish(orderKey, m), broker.ErrInvalid)
	broker.DeliverAfter(m, broker.MaxDelay+time.Hour)
	f.wantError("too far ahead", f.broker.Publish(work, m), broker.ErrInvalid)
	f.wantContents(work)
}
