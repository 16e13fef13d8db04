// Package pgstore makes a handler's effects in PostgreSQL happen exactly once.
//
// [Store] is an inbox for the Idempotency middleware: the handler writes through
// [Tx], and its writes commit with the done mark or not at all. [Outbox] puts
// outgoing messages into the same transaction, and [Relay] sends them on to the
// broker. [Migrate] creates the tables.
package pgstore

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/backstop/backstop/store"
)

// Config adjusts a [Store]. The zero value is safe.
type Config struct {
	// IsoLevel is the isolation level of handlers' transactions. Default: the
	// database's own.
	IsoLevel pgx.TxIsoLevel
}

// Store is a [store.Store] whose claims are transactions. Share one between all
// routes that share a pool: it leaves one of the pool's connections free, so
// that a handler which also queries the pool cannot deadlock.
type Store struct {
	pool    *pgxpool.Pool
	options pgx.TxOptions
	slots   chan struct{}
	claims  atomic.Uint64
}

// New returns a store with the default [Config]. The pool stays the caller's to
// close.
func New(pool *pgxpool.Pool) *Store { return NewWithConfig(pool, Config{}) }

// NewWithConfig is [New] with settings.
func NewWithConfig(pool *pgxpool.Pool, config Config) *Store {
	return &Store{
		pool:    pool,
		options: pgx.TxOptions{IsoLevel: config.IsoLevel},
		slots:   make(chan struct{}, max(pool.Stat().MaxConns()-1, 1)),
	}
}

// Transactional is true.
func (*Store) Transactional() bool { return true }

// Claim implements [store.Store]. It waits for a free connection. The claim
// lasts as long as its transaction, and retention counts from the claim.
func (s *Store) Claim(ctx context.Context, key store.Key, terms store.Terms) (store.Claim, error) {
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, unavailable(ctx.Err())
	}
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		<-s.slots
		return nil, unavailable(err)
	}
	tx, err := s.begin(ctx, conn.Conn(), key.String(), terms.WithDefaults())
	if err != nil {
		s.giveBack(conn)
		return nil, err
	}
	return &claim{store: s, conn: conn, wire: conn.Conn().PgConn(), tx: tx}, nil
}

// giveBack leaves it to the pool to close a connection that is still in use.
func (s *Store) giveBack(conn *pgxpool.Conn) {
	conn.Release()
	<-s.slots
}

// The primary key alone would give one effect, but a twin would wait on it for
// the whole of the first one's handler. The lock turns the twin away instead.
const insertMark = `
	INSERT INTO backstop_inbox AS mark (key, expires_at)
	SELECT $1, now() + $2::interval WHERE pg_try_advisory_xact_lock($3)
	ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at WHERE mark.expires_at <= now()`

func (s *Store) begin(ctx context.Context, conn *pgx.Conn, key string, terms store.Terms) (pgx.Tx, error) {
	if err := keepAlive(ctx, conn, terms.Lease); err != nil {
		return nil, unavailable(err)
	}
	if s.claims.Add(1)%cleanEvery == 1 {
		if _, err := cleanBatch(ctx, conn); err != nil {
			return nil, unavailable(err)
		}
	}

	var inserted bool
	var batch pgx.Batch
	batch.BeginTx(s.options)
	batch.Queue(insertMark, []byte(key), terms.Retention, lockID("inbox", key)).Exec(func(tag pgconn.CommandTag) error {
		inserted = tag.RowsAffected() == 1
		return nil
	})
	results := conn.SendBatch(ctx, &batch)
	err := results.Close()
	if err == nil && inserted {
		return results.Tx(), nil
	}
	// Above read committed, a twin that has just committed fails the insert.
	if err == nil || sqlState(err) == codeSerializationFailure {
		err = results.Tx().Rollback(ctx)
	}
	if err != nil {
		return nil, unavailable(explain(err))
	}
	return nil, whyRefused(ctx, conn, key)
}

func whyRefused(ctx context.Context, conn *pgx.Conn, key string) error {
	const isDone = `SELECT EXISTS (SELECT FROM backstop_inbox WHERE key = $1 AND expires_at > now())`
	var done bool
	if err := conn.QueryRow(ctx, isDone, []byte(key)).Scan(&done); err != nil {
		return unavailable(err)
	}
	if done {
		return store.ErrDone
	}
	return store.ErrRunning
}

// keepAlive has the server notice a vanished host within about a lease, where
// it would take over two hours and hold that host's claims all the while. It
// runs once for each connection, and keeps the operator's own settings.
func keepAlive(ctx context.Context, conn *pgx.Conn, lease time.Duration) error {
	const (
		flag = "backstop.keepalive"
		set  = `SELECT set_config(name, CASE name WHEN 'tcp_keepalives_count' THEN '3' ELSE $1 END, false)
			FROM pg_settings WHERE source = 'default'
			AND name IN ('tcp_keepalives_idle', 'tcp_keepalives_interval', 'tcp_keepalives_count')`
	)
	data := conn.PgConn().CustomData()
	if data[flag] != nil {
		return nil
	}
	seconds := int(min(max(lease/4, time.Second), time.Hour).Seconds())
	if _, err := conn.Exec(ctx, set, strconv.Itoa(seconds)); err != nil {
		return err
	}
	data[flag] = true
	return nil
}
