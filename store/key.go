package store

import (
	"crypto/sha256"
	"encoding/hex"
	"strconv"
)

const (
	maxPlainScope = 255 // the longest name of an AMQP queue
	maxPlainID    = 128
)

// Key names one message for one consumer. Both parts may hold any bytes.
type Key struct {
	// Scope keeps apart consumers that see the same message.
	Scope string
	// ID is the same for a message and all of its duplicates.
	ID string
}

// String returns the key as stores keep it: the scope's length in bytes, the
// scope and the ID, joined by colons, as in "14:orders.process:A-1".
//
// A scope of more than 255 bytes (with its length) or an ID of more than 128
// (with its colon) is replaced by "#" and its SHA-256 in hex. So different keys
// give different strings, of at most 388 bytes.
func (k Key) String() string {
	b := make([]byte, 0, 128)
	if len(k.Scope) > maxPlainScope {
		b = appendDigest(b, k.Scope)
	} else {
		b = strconv.AppendInt(b, int64(len(k.Scope)), 10)
		b = append(append(b, ':'), k.Scope...)
	}
	if len(k.ID) > maxPlainID {
		return string(appendDigest(b, k.ID))
	}
	return string(append(append(b, ':'), k.ID...))
}

func appendDigest(b []byte, s string) []byte {
	sum := sha256.Sum256([]byte(s))
	return hex.AppendEncode(append(b, '#'), sum[:])
}
