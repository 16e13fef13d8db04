package pgstore_test

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/store/pgstore"
)

func ExampleTx() {
	credit := func(ctx context.Context, account string, cents int) error {
		tx, err := pgstore.Tx(ctx)
		if err != nil {
			return err
		}
		_, err = tx.Exec(ctx, `UPDATE accounts SET cents = cents + $1 WHERE id = $2`, cents, account)
		return err
	}

	// Called outside the Idempotency middleware, the handler writes nothing.
	fmt.Println(errors.Is(credit(context.Background(), "ada", 1200), pgstore.ErrNoTx))
	// Output: true
}

func ExampleOutbox() {
	event := message.NewMessage("A-1", []byte(`{"id":"A-1"}`))

	// Without event.SetContext(pgstore.WithTx(ctx, tx)), there is nothing to join.
	err := pgstore.Outbox{Destination: "orders"}.Publish("order.created", event)
	fmt.Println(errors.Is(err, pgstore.ErrNoTx))
	// Output: true
}

func ExampleMigrations() {
	for line := range strings.Lines(pgstore.Migrations()[0]) {
		if table, ok := strings.CutPrefix(line, "CREATE TABLE "); ok {
			fmt.Println(strings.Fields(table)[0])
		}
	}
	// Output:
	// backstop_schema
	// backstop_inbox
	// backstop_outbox
}
