package pgstore

import (
	"fmt"
	"maps"
	"slices"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/jackc/pgx/v5"
	"go.opentelemetry.io/otel/propagation"
)

// Outbox is a [message.Publisher] that writes each message into the transaction
// in that message's context: a handler's, or one given to [WithTx]. A [Relay]
// sends the message once the transaction has committed.
//
// The UUID, metadata and payload are kept byte for byte. A message without a
// UUID is given one, and one without a traceparent gets that of its context.
type Outbox struct {
	// Destination is the name of the publisher in [Relay.Publishers] that is
	// to send the messages. Default: "".
	Destination string
}

// See doorbell for the lock and the notification.
const insertMessage = `
	INSERT INTO backstop_outbox (destination, topic, uuid, metadata, payload) VALUES ($1, $2, $3, $4, $5)
	RETURNING CASE WHEN NOT pg_try_advisory_xact_lock_shared($6) THEN pg_notify($7, '') END`

// Publish writes the messages. After an error, roll the transaction back; the
// router fails the attempt, as the error has a Final method that returns true.
func (o Outbox) Publish(topic string, messages ...*message.Message) error {
	if err := o.write(topic, messages); err != nil {
		return finalError{fmt.Errorf("write to the outbox for topic %q: %w", topic, explain(err))}
	}
	return nil
}

// Close does nothing.
func (Outbox) Close() error { return nil }

func (o Outbox) write(topic string, messages []*message.Message) error {
	bell := newDoorbell(o.Destination)
	var batch pgx.Batch
	for i, msg := range messages {
		tx, err := Tx(msg.Context())
		if err != nil {
			return err
		}
		uuid := msg.UUID
		if uuid == "" {
			uuid = watermill.NewUUID()
		}
		payload := []byte(msg.Payload)
		if payload == nil {
			payload = []byte{}
		}
		batch.Queue(insertMessage, o.Destination, topic, []byte(uuid), encodeMetadata(msg), payload, bell.lock, bell.channel)
		if i+1 < len(messages) && inTransaction(messages[i+1], tx) {
			continue
		}
		if err := tx.SendBatch(msg.Context(), &batch).Close(); err != nil {
			return err
		}
		batch = pgx.Batch{}
	}
	return nil
}

func inTransaction(msg *message.Message, tx pgx.Tx) bool {
	own, err := Tx(msg.Context())
	return err == nil && own.Conn() == tx.Conn()
}

// encodeMetadata gives names and values in turn. JSON would mangle bytes that
// are not UTF-8, and jsonb refuses NUL.
func encodeMetadata(msg *message.Message) [][]byte {
	metadata := propagation.MapCarrier{}
	if msg.Metadata["traceparent"] == "" {
		propagation.TraceContext{}.Inject(msg.Context(), metadata)
	}
	maps.Copy(metadata, msg.Metadata)
	pairs := make([][]byte, 0, 2*len(metadata))
	for _, name := range slices.Sorted(maps.Keys(metadata)) {
		pairs = append(pairs, []byte(name), []byte(metadata[name]))
	}
	return pairs
}

func decodeMetadata(pairs [][]byte) message.Metadata {
	metadata := make(message.Metadata, len(pairs)/2)
	for ; len(pairs) >= 2; pairs = pairs[2:] {
		metadata[string(pairs[0])] = string(pairs[1])
	}
	return metadata
}
