package broker

import "time"

// Envelope is a message as it stands on the wire, with nothing lost.
type Envelope struct {
	// Exchange is empty for the default exchange.
	Exchange   string
	RoutingKey string

	// Headers hold nil, bool, uint8, int8, int16, uint16, int32, uint32, int64,
	// float32, float64, string, []byte, [Decimal], time.Time, and []any and
	// map[string]any of those.
	Headers map[string]any

	MessageID       string
	CorrelationID   string
	ContentType     string
	ContentEncoding string
	Type            string
	ReplyTo         string
	Expiration      string
	UserID          string
	AppID           string
	Timestamp       time.Time
	Priority        uint8

	Body []byte
}

// Decimal is a header's decimal number: Value divided by ten to the Scale.
type Decimal struct {
	Scale uint8
	Value int32
}
