package pgstore

import (
	"context"
	"errors"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/backstop/backstop/broker"
)

const (
	// maxRoundBytes bounds the memory of a batch of large messages.
	maxRoundBytes = 16 << 20
	// maxErrorBytes bounds last_error.
	maxErrorBytes = 1024
)

// row is a message on its way out.
type row struct {
	id       int64
	topic    string
	uuid     []byte
	metadata [][]byte
	payload  []byte
	attempts int

	err error // the outcome of publishing it
}

// tally is how the rows of one round fared.
type tally struct {
	sent, failed int
	// refused are those of the failed that the broker, or its client, turned down.
	refused int
}

// outage reports whether nothing suggests that the broker is up.
func (t tally) outage() bool { return t.failed > 0 && t.sent+t.refused == 0 }

func refusal(err error) bool {
	return errors.Is(err, broker.ErrUnroutable) || errors.Is(err, broker.ErrInvalid) || errors.Is(err, broker.ErrRefused)
}

// round sends one batch. Its rows stay locked meanwhile, which keeps other
// relays off them and frees them the moment that this one dies.
func (l *lane) round(ctx context.Context) (t tally, err error) {
	tx, rows, err := l.lockDue(ctx)
	if err != nil {
		return t, err
	}
	l.publish(ctx, rows)

	// What was confirmed is recorded even when stopping, or it would be sent again.
	recording, cancel := context.WithTimeout(context.WithoutCancel(ctx), queryTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { time.AfterFunc(stopTimeout, cancel) })()

	var confirmed []int64
	var batch pgx.Batch
	for _, r := range rows {
		switch {
		case r.err == nil:
			confirmed = append(confirmed, r.id)
		case ctx.Err() == nil:
			if t.failed++; t.failed == 1 {
				defer func() { l.logFailure(ctx, r, t.failed) }()
			}
			if refusal(r.err) {
				t.refused++
			}
			batch.Queue(`UPDATE backstop_outbox SET attempts = attempts + 1, last_error = $2,
				due_at = clock_timestamp() + $3::interval WHERE id = $1`, r.id, errorText(r.err), l.retryWait(r))
		}
	}
	if t.sent = len(confirmed); t.sent > 0 {
		batch.Queue(`DELETE FROM backstop_outbox WHERE id = ANY ($1)`, confirmed)
	}
	batch.Queue("COMMIT")
	return t, tx.SendBatch(recording, &batch).Close()
}

func (l *lane) lockDue(ctx context.Context) (pgx.Tx, []*row, error) {
	// The timeout frees the rows of a relay that is frozen or cut off. The table
	// swings between empty and huge, and a plan cached while it was empty would
	// scan the whole backlog for each batch.
	const settings = `SELECT set_config('idle_in_transaction_session_timeout', $1, true),
		set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true)`
	const selectDue = `SELECT id, topic, uuid, metadata, payload, attempts FROM backstop_outbox
		WHERE destination = $1 AND due_at <= now() ORDER BY due_at, id LIMIT $2 FOR UPDATE SKIP LOCKED`
	longestRound := min((2*l.config.PublishTimeout + queryTimeout).Milliseconds(), math.MaxInt32)

	var due []*row
	var batch pgx.Batch
	batch.BeginTx(pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	batch.Queue(settings, strconv.FormatInt(longestRound, 10))
	batch.Queue(selectDue, l.destination, l.config.BatchSize).Query(func(rows pgx.Rows) error {
		for size := 0; size < maxRoundBytes && rows.Next(); {
			r := new(row)
			if err := rows.Scan(&r.id, &r.topic, &r.uuid, &r.metadata, &r.payload, &r.attempts); err != nil {
				return err
			}
			due, size = append(due, r), size+len(r.payload)
		}
		return rows.Err()
	})

	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	results := l.conn.SendBatch(ctx, &batch)
	err := results.Close()
	if err == nil && len(due) > 0 {
		err = l.bell.disarm(ctx, l.conn)
	}
	return results.Tx(), due, err
}

func (l *lane) retryWait(r *row) time.Duration {
	return min(time.Second<<min(max(r.attempts, 0), 20), l.config.MaxRetryWait)
}

func (l *lane) logFailure(ctx context.Context, first *row, failed int) {
	l.logger.WarnContext(ctx, "outbox messages were not published, and will be tried again",
		"count", failed, "row", first.id, "topic", first.topic, "message_id", string(first.uuid),
		"attempts", first.attempts+1, "error", errorText(first.err))
}

// errorText makes any error fit a text column, or one row could fail its batch.
func errorText(err error) string {
	text := err.Error()
	text = strings.ReplaceAll(text[:min(len(text), maxErrorBytes)], "\x00", "?")
	return strings.ToValidUTF8(text, "?")
}
