package router_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
)

type items = []*router.Item[string]

func TestABatchGoesWhenFullOrWhenItHasWaited(t *testing.T) {
	inMemory(t, func(t *testing.T, h *harness) {
		start := time.Now()
		var batches journal[string]
		h.Start(newRouter(h, router.Route{Handler: router.Batch(10, time.Minute, func(_ context.Context, batch items) error {
			batches.add(fmt.Sprint(len(batch), " at ", time.Since(start)))
			return nil
		})}))
		send(h, numbered(23)...)
		h.WantHandled(numbered(23)...)
		batches.want(t, "10 at 0s", "10 at 0s", "3 at 1m0s")
	})
}

func TestEachMessageOfABatchHasItsOwnResult(t *testing.T) {
	onBoth(t, func(_ *testing.T, h *harness) {
		h.Start(newRouter(h, router.Route{Handler: router.Batch(10, 50*time.Millisecond, func(_ context.Context, batch items) error {
			for _, item := range batch {
				switch {
				case item.Value == "panics":
					panic("bad row")
				case item.Value == "bad":
					item.Fail(router.Permanent(errDown))
				case item.Value == "flaky" && router.Delivery(item.Context()).Attempt == 1:
					item.Fail(errDown)
				default:
					item.Fail(router.Emit(item.Context(), "", item.Value))
				}
			}
			return nil
		})}))
		send(h, "good", "good", "bad", "flaky", "panics", "last")
		h.Send("x", "in", "garbled", "{")
		h.WantPublished("out", `"good"`, `"flaky"`, `"last"`)
		h.WantRetried("good", 0)
		h.WantRetried("flaky", 1)
		h.WantParked(broker.Permanent, "bad")
		h.WantParked(broker.Exhausted, "panics")
		h.WantParked(broker.Undecodable, "garbled")
	})
}

func TestABatchsErrorAndTimeoutFailAllOfIt(t *testing.T) {
	inMemory(t, func(_ *testing.T, h *harness) {
		h.Start(newRouter(h, router.Route{
			Middleware: []router.Middleware{middleware.Timeout{After: time.Minute}},
			Handler: router.Batch(2, time.Second, func(ctx context.Context, batch items) error {
				clear(batch)
				<-ctx.Done()
				return ctx.Err()
			}),
		}))
		send(h, "A", "B")
		h.WantParked(broker.Exhausted, "A", "B")
	})
}

func TestADrainFlushesTheBatch(t *testing.T) {
	inMemory(t, func(t *testing.T, h *harness) {
		var rows journal[string]
		drain := run(t, newRouter(h, router.Route{Handler: router.Batch(10, time.Hour, func(_ context.Context, batch items) error {
			for _, item := range batch {
				rows.add(item.Value)
			}
			return nil
		})}))
		send(h, "A", "B")
		synctest.Wait()
		must(t, drain())
		if got := slices.Sorted(slices.Values(rows.all())); !slices.Equal(got, []string{"A", "B"}) {
			t.Errorf("the drain flushed %q", got)
		}
	})
}
