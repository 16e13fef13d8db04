package redisstore_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/redis/go-redis/v9"

	"github.com/backstop/backstop/store"
	"github.com/backstop/backstop/store/redisstore"
)

func ExampleNew() {
	client := redis.NewClient(&redis.Options{Addr: "redis.internal:6379"})
	defer client.Close()
	s := redisstore.New(client) // for middleware.Idempotency{Store: s}

	// Whatever keeps Redis from answering, such as an ended context, is
	// ErrUnavailable, on which the middleware postpones the message.
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, err := s.Claim(ctx, store.Key{Scope: "orders.process", ID: "A-1"}, store.Terms{})
	fmt.Println(errors.Is(err, store.ErrUnavailable))
	// Output: true
}
