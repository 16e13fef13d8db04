package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/backstop/backstop/router"
)

// chargeCard is a pretend payment gateway, in which the card picks the outcome.
// A real one would be sent router.Delivery(ctx).IdempotencyKey, so that a crash
// just after a charge cannot lead to a second.
func chargeCard(ctx context.Context, card string) error {
	switch card {
	case "ok":
		return nil
	case "slow":
		select {
		case <-time.After(2 * time.Second):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	case "flaky":
		if router.Delivery(ctx).Attempt <= 2 {
			return errors.New("the gateway timed out")
		}
		return nil
	case "down":
		return errors.New("the gateway is down")
	case "declined":
		return router.Permanent(errors.New("the card was declined"))
	case "panic":
		panic("a bug in the gateway's client")
	case "crash":
		os.Exit(1)
	}
	return router.Permanent(fmt.Errorf("unknown card %.40q: use ok, slow, flaky, down, declined, panic or crash", card))
}
