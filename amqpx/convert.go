package amqpx

import (
	"fmt"
	"maps"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/backstop/backstop/broker"
)

func toPublishing(e *broker.Envelope) amqp.Publishing {
	return amqp.Publishing{
		Headers: toTable(e.Headers), DeliveryMode: amqp.Persistent, Body: e.Body,
		MessageId: e.MessageID, CorrelationId: e.CorrelationID, ContentType: e.ContentType, ContentEncoding: e.ContentEncoding,
		Type: e.Type, ReplyTo: e.ReplyTo, Expiration: e.Expiration, UserId: e.UserID, AppId: e.AppID,
		Timestamp: e.Timestamp, Priority: e.Priority,
	}
}

func fromPublishing(p *amqp.Publishing) broker.Envelope {
	return broker.Envelope{
		Headers: fromTable(p.Headers), Body: p.Body,
		MessageID: p.MessageId, CorrelationID: p.CorrelationId, ContentType: p.ContentType, ContentEncoding: p.ContentEncoding,
		Type: p.Type, ReplyTo: p.ReplyTo, Expiration: p.Expiration, UserID: p.UserId, AppID: p.AppId,
		Timestamp: p.Timestamp, Priority: p.Priority,
	}
}

func toDelivery(e *broker.Envelope) amqp.Delivery {
	return amqp.Delivery{
		Exchange: e.Exchange, RoutingKey: e.RoutingKey, Headers: toTable(e.Headers), DeliveryMode: amqp.Persistent, Body: e.Body,
		MessageId: e.MessageID, CorrelationId: e.CorrelationID, ContentType: e.ContentType, ContentEncoding: e.ContentEncoding,
		Type: e.Type, ReplyTo: e.ReplyTo, Expiration: e.Expiration, UserId: e.UserID, AppId: e.AppID,
		Timestamp: e.Timestamp, Priority: e.Priority,
	}
}

func fromDelivery(d *amqp.Delivery) broker.Envelope {
	return broker.Envelope{
		Exchange: d.Exchange, RoutingKey: d.RoutingKey, Headers: fromTable(d.Headers), Body: d.Body,
		MessageID: d.MessageId, CorrelationID: d.CorrelationId, ContentType: d.ContentType, ContentEncoding: d.ContentEncoding,
		Type: d.Type, ReplyTo: d.ReplyTo, Expiration: d.Expiration, UserID: d.UserId, AppID: d.AppId,
		Timestamp: d.Timestamp, Priority: d.Priority,
	}
}

func toTable(headers map[string]any) amqp.Table { return convertTable(headers, toField) }
func fromTable(table amqp.Table) map[string]any { return convertTable(table, fromField) }

// convertTable leaves table as it is, and copies it only if a value must change.
func convertTable(table map[string]any, convert func(any) (any, bool)) map[string]any {
	var converted map[string]any
	for name, value := range table {
		if value, changed := convert(value); changed {
			if converted == nil {
				converted = maps.Clone(table)
			}
			converted[name] = value
		}
	}
	if converted == nil {
		return table
	}
	return converted
}

func convertArray(array []any, convert func(any) (any, bool)) []any {
	converted := make([]any, len(array))
	for i, item := range array {
		converted[i], _ = convert(item)
	}
	return converted
}

func toField(value any) (converted any, changed bool) {
	switch v := value.(type) {
	case int:
		// The client library would cut it to 32 bits.
		return int64(v), true
	case broker.Decimal:
		return amqp.Decimal(v), true
	case map[string]any:
		return toTable(v), true
	case []any:
		return convertArray(v, toField), true
	}
	return value, false
}

func fromField(value any) (converted any, changed bool) {
	switch v := value.(type) {
	case amqp.Decimal:
		return broker.Decimal(v), true
	case amqp.Table:
		return fromTable(v), true
	case []any:
		return convertArray(v, fromField), true
	}
	return value, false
}

// The broker takes headers past these limits, but the client library drops the
// connection that they are delivered on.
const (
	maxDepth   = 32
	maxEntries = 8192
)

func checkReadable(value any, depth int) error {
	var entries int
	switch v := value.(type) {
	case map[string]any:
		entries = len(v)
		for _, item := range v {
			if err := checkReadable(item, depth+1); err != nil {
				return err
			}
		}
	case []any:
		entries = len(v)
		for _, item := range v {
			if err := checkReadable(item, depth+1); err != nil {
				return err
			}
		}
	default:
		return nil
	}
	if depth > maxDepth || entries > maxEntries {
		return fmt.Errorf("%w: headers may nest %d deep, with %d entries in a table or an array: move the rest into the body", broker.ErrInvalid, maxDepth, maxEntries)
	}
	return nil
}
