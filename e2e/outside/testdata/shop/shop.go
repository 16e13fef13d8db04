package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/router"
)

type Order struct {
	ID   string `json:"id"`
	Card string `json:"card"`
}

type Charged struct {
	OrderID string `json:"order_id"`
}

func charge(ctx context.Context, o Order) (Charged, error) {
	switch {
	case o.Card == os.Getenv("BLOCKED_CARD"):
		return Charged{}, router.Permanent(errors.New("the card is blocked"))
	case o.Card == "slow" && router.Delivery(ctx).Attempt == 1:
		return Charged{}, errors.New("the bank timed out")
	}
	fmt.Println("charged", o.ID)
	return Charged{OrderID: o.ID}, nil
}

func ship(_ context.Context, c Charged) error {
	fmt.Println("shipped", c.OrderID)
	return nil
}

// audit reports every attempt that fails.
func audit(next message.HandlerFunc) message.HandlerFunc {
	return func(m *message.Message) ([]*message.Message, error) {
		out, err := next(m)
		if err != nil {
			fmt.Printf("audit %s: %v\n", m.UUID, err)
		}
		return out, err
	}
}
