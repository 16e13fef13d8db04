// Package protobuf is a router codec for Protocol Buffers' binary format.
package protobuf

import (
	"fmt"
	"reflect"

	"google.golang.org/protobuf/proto"
)

// Codec is for handlers that take and return pointers to generated messages. A
// route whose handler has another type is refused at start.
type Codec struct{}

// Decode implements router.Codec. An empty body is a message with no field set.
func (Codec) Decode(body []byte, v any) error {
	m, ok := v.(proto.Message)
	if !ok {
		return notAMessage(reflect.TypeOf(v))
	}
	return proto.Unmarshal(body, m)
}

// Encode implements router.Codec.
func (Codec) Encode(v any) ([]byte, error) {
	m, ok := v.(proto.Message)
	if !ok {
		return nil, notAMessage(reflect.TypeOf(v))
	}
	return proto.Marshal(m)
}

// ContentType is "application/x-protobuf".
func (Codec) ContentType() string { return "application/x-protobuf" }

// CheckType refuses a type that is not a pointer to a generated message.
func (Codec) CheckType(t reflect.Type) error {
	if !t.Implements(reflect.TypeFor[proto.Message]()) {
		return notAMessage(t)
	}
	return nil
}

func notAMessage(t reflect.Type) error {
	return fmt.Errorf("the Protobuf codec cannot take a %v: use a pointer to a generated message", t)
}
