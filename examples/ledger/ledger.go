package main

import (
	"context"
	"errors"
	"strings"
	"unicode"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/router"
	"github.com/backstop/backstop/store/pgstore"
)

// Transfer moves money. An account starts at 0 and may be overdrawn.
type Transfer struct {
	ID    string `json:"id"`
	From  string `json:"from"`
	To    string `json:"to"`
	Cents int64  `json:"cents"`
}

// Booked announces that a transfer shows in the balances.
type Booked struct {
	TransferID string `json:"transfer_id"`
}

func (t Transfer) validate() error {
	for _, name := range []string{t.ID, t.From, t.To} {
		if name == "" || len(name) > 128 || strings.ContainsFunc(name, unicode.IsControl) {
			return errors.New("id, from and to must each be 1 to 128 bytes of printable text")
		}
	}
	if t.From == t.To || t.Cents <= 0 {
		return errors.New("a transfer needs two different accounts and positive cents")
	}
	return nil
}

// book would double a transfer if it ran twice, and does nothing to prevent that.
// Its write, its event and the done mark commit together or not at all.
func book(ctx context.Context, t Transfer) (Booked, error) {
	if err := t.validate(); err != nil {
		return Booked{}, router.Permanent(err)
	}
	tx, err := pgstore.Tx(ctx)
	if err != nil {
		return Booked{}, err
	}
	// Locking the accounts in order keeps opposite transfers from deadlocking.
	_, err = tx.Exec(ctx, `
		INSERT INTO balances VALUES ($1, -$3::bigint), ($2, $3) ORDER BY 1
		ON CONFLICT (account) DO UPDATE SET cents = balances.cents + excluded.cents`,
		t.From, t.To, t.Cents)
	return Booked{TransferID: t.ID}, err
}

var topology = broker.Topology{
	Exchanges: []broker.Exchange{{Name: "ledger"}},
	Queues: []broker.Queue{
		{Name: "ledger.transfers", Bindings: []broker.Binding{{Exchange: "ledger", Key: "transfer.requested"}}},
		{Name: "ledger.booked", Bindings: []broker.Binding{{Exchange: "ledger", Key: "transfer.booked"}}},
	},
}

// outbox is a publisher that only writes rows. The relay sends them on.
var outbox = pgstore.Outbox{Destination: "ledger"}

func newConsumer(db *pgxpool.Pool, b broker.Adapter, workers int) *router.Router {
	r := router.New(router.Config{})
	r.Use(
		middleware.Tracing{},
		middleware.Poison{},
		middleware.Retry{},
		middleware.Idempotency{Store: pgstore.New(db), Key: middleware.JSONKey("id")},
	)
	r.Add(router.Route{
		Name:         "book",
		Subscriber:   b,
		Topic:        "ledger.transfers",
		Workers:      workers,
		Handler:      router.Transform(book),
		Publisher:    outbox,
		PublishTopic: "transfer.booked",
	})
	return r
}

// migrate may run in several processes at once.
func migrate(ctx context.Context, db *pgxpool.Pool) error {
	if err := pgstore.Migrate(ctx, db); err != nil {
		return err
	}
	_, err := db.Exec(ctx, `
		SELECT pg_advisory_xact_lock(hashtext('ledger schema'));
		CREATE TABLE IF NOT EXISTS requests (id text PRIMARY KEY, transfer jsonb NOT NULL);
		CREATE TABLE IF NOT EXISTS balances (account text PRIMARY KEY, cents bigint NOT NULL)`)
	return err
}
