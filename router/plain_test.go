package router_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/ThreeDotsLabs/watermill/pubsub/gochannel"

	"github.com/backstop/backstop/router"
)

// onGoChannel runs a route with no middleware on a plain subscriber that has one message.
func onGoChannel(t *testing.T, fn func(context.Context, string) error) (drain func() error) {
	pubsub := gochannel.NewGoChannel(gochannel.Config{}, nil)
	t.Cleanup(func() { pubsub.Close() })
	r := router.New(router.Config{Logger: quiet})
	r.Add(router.Route{Subscriber: pubsub, Topic: "in", Handler: router.Consume(fn)})
	drain = run(t, r)
	must(t, pubsub.Publish("in", message.NewMessage("A", []byte(`""`))))
	return drain
}

func TestAPlainSubscribersMessagesWaitInProcess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		var seen journal[string]
		script := []error{errDown, router.Postpone(time.Minute, nil), router.RetryAfter(time.Hour, errDown), nil}
		drain := onGoChannel(t, func(ctx context.Context, _ string) error {
			seen.add(fmt.Sprint(time.Since(start), router.Delivery(ctx).Attempt))
			return script[len(seen.all())-1]
		})
		time.Sleep(2 * time.Hour)
		must(t, drain())
		seen.want(t, "0s 1", "100ms 1", "1m0.1s 1", "1h1m0.1s 2")
	})
}

func TestAPlainSubscriberIsCancelledOnlyAfterTheDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var results journal[error]
		drain := onGoChannel(t, func(ctx context.Context, _ string) error {
			time.Sleep(10 * time.Second)
			results.add(ctx.Err())
			return nil
		})
		synctest.Wait()
		must(t, drain())
		results.want(t, nil)
	})
}
