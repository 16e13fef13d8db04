package broker

// The metadata keys that stand for a message's properties. An adapter sets them
// on what it delivers, and reads them from what it publishes. All other metadata
// travels as headers. A header that has one of these names appears in metadata
// with "_header:" before it.
const (
	ContentTypeKey     = "_content_type"
	ContentEncodingKey = "_content_encoding"
	CorrelationIDKey   = "_correlation_id"
	ReplyToKey         = "_reply_to"
	TypeKey            = "_type"
	AppIDKey           = "_app_id"
	// UserIDKey is the account that published the message. RabbitMQ refuses any
	// but the publisher's own, so a forwarded message does not pass it on.
	UserIDKey = "_user_id"
	// ExpirationKey is how long the message may stay queued, in milliseconds.
	ExpirationKey = "_expiration"
	// TimestampKey is a time in RFC 3339, of which whole seconds are kept.
	TimestampKey = "_timestamp"
	// PriorityKey is a number from 0 to 255.
	PriorityKey = "_priority"
	// MessageIDKey is set only where the message_id property differs from the
	// message's UUID. A message forwarded under a new UUID does not pass it on.
	MessageIDKey = "_message_id"
)
