package middleware_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	"github.com/backstop/backstop/internal/testenv"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
	"github.com/backstop/backstop/store"
	"github.com/backstop/backstop/store/pgstore"
	"github.com/backstop/backstop/store/redisstore"
)

const orders = 30

// sendTwins has each order sent twice, and waits until all are acknowledged.
func (r *rig) sendTwins(s store.Store, handle func(*message.Message) error) {
	var acked atomic.Int64
	count := router.MiddlewareFunc(func(next message.HandlerFunc) message.HandlerFunc {
		return func(m *message.Message) ([]*message.Message, error) {
			out, err := next(m)
			if err == nil {
				acked.Add(1)
			}
			return out, err
		}
	})
	r.consume(handle, count, r.poison(), middleware.Retry{Initial: 10 * time.Millisecond},
		middleware.Idempotency{Store: s, Scope: "s", Lease: testenv.Patience})
	for _, id := range ids("A", orders) {
		r.send(id, id)
	}
	testenv.Eventually(r, "every message to be acknowledged", func() bool { return acked.Load() == 2*orders })
	r.wantNoneParked()
}

func withRealTime(t *testing.T, test func(*rig)) {
	t.Parallel()
	for _, s := range []setting{oursOnAdapter, stockOnPlain} {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			test(newRig(t, s))
		})
	}
}

func TestTwinsMakeOneEffectWithRedis(t *testing.T) {
	withRealTime(t, func(r *rig) {
		space := testenv.Redis(r)
		options, err := redis.ParseURL(space.URL)
		if err != nil {
			r.Fatal(err)
		}
		client := redis.NewClient(options)
		r.Cleanup(func() { client.Close() })
		var effects atomic.Int64
		r.sendTwins(redisstore.NewWithConfig(client, redisstore.Config{Prefix: space.Prefix}), func(m *message.Message) error {
			if attemptOf(m) == 1 {
				return errDown
			}
			effects.Add(1)
			return nil
		})
		if effects.Load() != orders {
			r.Errorf("%d effects for %d orders", effects.Load(), orders)
		}
	})
}

func TestTwinsMakeOneRowWithPostgres(t *testing.T) {
	withRealTime(t, func(r *rig) {
		ctx := context.Background()
		pool, err := pgxpool.New(ctx, testenv.Postgres(r))
		if err != nil {
			r.Fatal(err)
		}
		r.Cleanup(pool.Close)
		if err := pgstore.Migrate(ctx, pool); err != nil {
			r.Fatal(err)
		}
		const schema = `CREATE TABLE charges (id text, ok bool); CREATE TABLE allowed (ok bool PRIMARY KEY);
			INSERT INTO allowed VALUES (true);
			ALTER TABLE charges ADD FOREIGN KEY (ok) REFERENCES allowed DEFERRABLE INITIALLY DEFERRED`
		if _, err := pool.Exec(ctx, schema); err != nil {
			r.Fatal(err)
		}
		var cut atomic.Bool
		r.sendTwins(pgstore.New(pool), func(m *message.Message) error {
			tx, err := pgstore.Tx(m.Context())
			if err != nil {
				return err
			}
			// The first attempt fails in the handler, and the second at the commit.
			if _, err := tx.Exec(m.Context(), "INSERT INTO charges VALUES ($1, $2)", m.UUID, attemptOf(m) > 2); err != nil {
				return err
			}
			if !cut.Swap(true) {
				_, err := tx.Exec(m.Context(), "SELECT pg_terminate_backend(pg_backend_pid())")
				return router.Permanent(fmt.Errorf("an outage must not park this: %w", err))
			}
			if attemptOf(m) == 1 {
				return errDown
			}
			return nil
		})
		var rows, distinct int
		if err := pool.QueryRow(ctx, "SELECT count(*), count(DISTINCT id) FROM charges").Scan(&rows, &distinct); err != nil {
			r.Fatal(err)
		}
		if rows != orders || distinct != orders {
			r.Errorf("%d rows of %d orders, want %d of each", rows, distinct, orders)
		}
	})
}
