package main

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"
)

const (
	// The peers' keys and values are as long as Backstop's.
	markScope = "14:" + workQueue + ":"
	markDone  = "1"
)

// dialRedis takes 0 for the client's default number of connections.
func (t *trial) dialRedis(connections int) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: t.Servers.Redis, PoolSize: connections})
	check(client.Ping(t.ctx).Err())
	return client
}

// guard is the peers' idempotency: two plain calls, with no owner to check and
// no lease to renew.
func (t *trial) guard(connections int) func(id string, handle func() error) error {
	client := t.dialRedis(connections)
	return func(id string, handle func() error) error {
		key := "backstop:" + markScope + id
		if claimed, err := client.SetNX(t.ctx, key, "running", time.Minute).Result(); !claimed {
			return err
		}
		if err := handle(); err != nil {
			return errors.Join(err, client.Del(t.ctx, key).Err())
		}
		return client.Set(t.ctx, key, markDone, 24*time.Hour).Err()
	}
}

// countMarks counts the messages that are marked as done.
func countMarks(ctx context.Context, client *redis.Client, total int) (done int, err error) {
	const step = 1000
	for from := 0; from < total; from += step {
		var keys []string
		for n := from; n < min(from+step, total); n++ {
			id, _ := newOrder(n)
			keys = append(keys, "backstop:"+markScope+id)
		}
		values, err := client.MGet(ctx, keys...).Result()
		if err != nil {
			return 0, err
		}
		for _, value := range values {
			if value == markDone {
				done++
			}
		}
	}
	return done, nil
}

// flush empties Redis, and returns how many bytes that freed.
func flush(ctx context.Context, client *redis.Client) (float64, error) {
	used := func() (float64, error) {
		info := client.InfoMap(ctx, "memory")
		if info.Err() != nil {
			return 0, fmt.Errorf("read Redis's memory: %w", info.Err())
		}
		return strconv.ParseFloat(info.Item("Memory", "used_memory"), 64)
	}
	before, beforeErr := used()
	flushErr := client.Do(ctx, "FLUSHALL", "SYNC").Err()
	after, afterErr := used()
	return before - after, errors.Join(beforeErr, flushErr, afterErr)
}
