package pgstore

import (
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/backstop/backstop/store"
)

// ErrNoTx means that a context carries no transaction.
var ErrNoTx = errors.New("no PostgreSQL transaction in the context: " +
	"in a handler, use the Idempotency middleware with pgstore and give every message an ID; " +
	"elsewhere, use pgstore.WithTx")

var (
	errNotYours = errors.New("the Idempotency middleware ends this transaction: " +
		"return nil to commit or an error to roll back, or call Begin for a savepoint")
	errEndedBySQL  = errors.New("the handler ended its transaction with a COMMIT or ROLLBACK statement: leave that to the Idempotency middleware")
	errLeftOpen    = errors.New("the handler left rows or a batch open, so its transaction was rolled back: close them before returning")
	errInterrupted = errors.New("a query's context ended, which closed the connection and rolled the handler's transaction back")
	errIgnored     = errors.New("a statement failed but the handler returned nil, so its transaction was rolled back: " +
		"return the error, or run the statement in a savepoint")
	errConnClosed = errors.New("the transaction's connection was lost")
)

// PostgreSQL's error codes.
const (
	codeIdleInTransaction    = "25P03"
	codeTransactionTimeout   = "25P04"
	codeSerializationFailure = "40001"
	codeUndefinedTable       = "42P01"
	codeDiskFull             = "53100"
	codeIOError              = "58030"
)

func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

// explain adds the way out to an error from one of this package's statements.
func explain(err error) error {
	if sqlState(err) == codeUndefinedTable {
		return fmt.Errorf("%w: call pgstore.Migrate, or check the connection's search_path", err)
	}
	return err
}

func unavailable(err error) error {
	return fmt.Errorf("%w: postgres: %w", store.ErrUnavailable, err)
}

// finalError tells the router not to publish again by itself: the transaction
// is missing or aborted, so only a new attempt can succeed.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

func (finalError) Final() bool { return true }
