package conformance

import (
	"context"
	"strconv"

	"github.com/backstop/backstop/broker"
)

var consumerCases = []func(*fixture){
	competingConsumersGetEachMessageOnce,
	nothingIsFetchedUntilAskedFor,
	pauseHandsBackWhatHasNotStarted,
	pausesNeverParkAMessage,
	closeAwaitsSettlementsAndRequeuesTheRest,
	orderedConsumerKeepsItsMessagesThroughAPause,
	orderedConsumerHandsOverInOrder,
	subscriptionCarriesOutVerdicts,
	unknownQueueAndClosedBrokerAreRefused,
}

func competingConsumersGetEachMessageOnce(f *fixture) {
	f.declare(broker.Queue{})
	one, other := f.consume(work, 2), f.consume(work, 2)
	f.awaitDepth(work, 0, 2)
	var ids []string
	want := map[string]int{}
	for i := range 40 {
		ids = append(ids, strconv.Itoa(i))
		want[ids[i]] = 1
	}
	f.publish(ids...)

	got, busy := map[string]int{}, map[*route]bool{}
	for range ids {
		var r broker.Received
		select {
		case r = <-one.Deliveries():
			busy[one] = true
		case r = <-other.Deliveries():
			busy[other] = true
		case <-f.ctx.Done():
			f.Fatalf("only these came: %v", got)
		}
		got[r.Message().UUID]++
		r.Ack()
	}
	equal(f, "the deliveries", got, want)
	equal(f, "consumers that had work", len(busy), 2)
	one.close()
	other.close()
	f.wantContents(work)
}

func nothingIsFetchedUntilAskedFor(f *fixture) {
	f.declare(broker.Queue{})
	r := f.idle(work, broker.ConsumeConfig{Prefetch: 4})
	f.publish("A", "B", "C", "D")
	f.awaitDepth(work, 4, 0)
	r.Fetch(2)
	first := r.next("A")
	f.awaitDepth(work, 2, 1)
	first.Ack()
	f.awaitDepth(work, 1, 1)
	f.must(r.Health())
}

func pauseHandsBackWhatHasNotStarted(f *fixture) {
	f.declare(broker.Queue{})
	f.publish("running", "taken", "fetched")
	r := f.consume(work, 3)
	running, taken := r.next("running"), r.next("taken")
	f.awaitDepth(work, 0, 1)
	started := running.Run(func() {
		r.Fetch(0)
		f.awaitDepth(work, 1, anyConsumers)
		f.must(running.Message().Context().Err())
	})
	equal(f, "a message runs before the pause", started, true)
	running.Ack()
	equal(f, "a message runs after the pause", taken.Run(func() {}), false)
	taken.Return()
	f.awaitDepth(work, 2, 0)

	r.Fetch(1)
	f.awaitDepth(work, 1, 1)
}

func pausesNeverParkAMessage(f *fixture) {
	f.declare(broker.Queue{Arguments: arguments{"x-delivery-limit": 3}})
	f.publish("A")
	r := f.idle(work, broker.ConsumeConfig{Prefetch: 1})
	for range 8 {
		r.Fetch(1)
		j := r.next("A")
		equal(f, "alone and the attempt", []any{j.Alone, j.Attempt}, []any{false, 1})
		r.Fetch(0)
		j.Return()
		f.awaitDepth(work, 1, 0)
	}
	f.wantContents(failed)
}

func closeAwaitsSettlementsAndRequeuesTheRest(f *fixture) {
	f.declare(broker.Queue{})
	f.publish("acked", "parked", "waiting", "unsettled")
	r := f.consume(work, 4)
	acked, parked, waiting, unsettled := r.next("acked"), r.next("parked"), r.next("waiting"), r.next("unsettled")
	acked.Ack()
	parked.judge(declined)
	waiting.judge(broker.Verdict{Action: broker.Retry, Delay: broker.MaxDelay})
	r.close()

	_, open := <-r.Deliveries()
	equal(f, "the deliveries are open", open, false)
	select {
	case <-unsettled.Message().Context().Done():
	case <-f.ctx.Done():
		f.Error("the context of a message that went back has not ended")
	}
	unsettled.Ack()
	f.wantContents(work, "unsettled")
	f.wantContents(failed, "parked")
	f.wantContents("work.wait.24h", "waiting")
}

func orderedConsumerKeepsItsMessagesThroughAPause(f *fixture) {
	f.declare(broker.Queue{})
	f.publish("A", "B", "C", "D")
	r := f.idle(work, broker.ConsumeConfig{Prefetch: 3, Ordered: true})
	r.Fetch(3)
	first := r.next("A")
	r.Fetch(0)
	first.Ack()
	r.Fetch(3)
	for _, id := range []string{"B", "C", "D"} {
		equal(f, id+" is redelivered", r.next(id).Redelivered, false)
	}
}

func orderedConsumerHandsOverInOrder(f *fixture) {
	for _, kind := range queueTypes {
		q := string(kind)
		f.must(f.broker.Declare(f.ctx, broker.Topology{Queues: []broker.Queue{{Name: q, Type: kind, SingleActiveConsumer: true}}}))
		f.fill(q, "A", "B", "C", "D")
		active := f.idle(q, broker.ConsumeConfig{Prefetch: 2, Ordered: true})
		active.Fetch(2)
		first := active.next("A")
		f.awaitDepth(q, 2, 1)
		standby := f.read(q, 4)
		active.Fetch(0)
		first.Return()
		active.close()
		var got string
		for range 4 {
			got += standby.next().MessageID
		}
		equal(f, q+": the order in which the standby gets them", got, "ABCD")
	}
}

func subscriptionCarriesOutVerdicts(f *fixture) {
	f.declare(broker.Queue{})
	f.publish("A")
	messages, err := f.broker.Subscribe(f.ctx, work)
	f.must(err)
	for i, verdict := range []broker.Verdict{{Action: broker.Retry}, declined} {
		m, open := <-messages
		if !open {
			f.Fatalf("attempt %d never came", i+1)
		}
		d := broker.DeliveryFrom(m.Context())
		equal(f, "the record", []any{d.Attempt, d.CanWait, d.CanPark}, []any{i + 1, true, true})
		d.Verdict = verdict
		m.Nack()
	}
	f.wantFailure(failed, broker.Permanent)
	f.must(f.broker.Close())
	_, open := <-messages
	equal(f, "the subscription is open after Close", open, false)
}

func unknownQueueAndClosedBrokerAreRefused(f *fixture) {
	f.declare(broker.Queue{Type: broker.Classic})
	if _, err := f.broker.Subscribe(f.ctx, "elsewhere"); err == nil {
		f.Error("a queue that is not in the topology can be subscribed to")
	}
	f.must(f.broker.Health())
	f.must(f.broker.Close())
	_, err := f.broker.Consume(context.Background(), work, broker.ConsumeConfig{})
	f.wantError("consuming", err, broker.ErrClosed)
	f.wantError("publishing", f.broker.Publish(work, order("A")), broker.ErrClosed)
	f.wantError("declaring", f.broker.Declare(f.ctx, broker.Topology{}), broker.ErrClosed)
	f.wantError("health", f.broker.Health(), broker.ErrClosed)
}
