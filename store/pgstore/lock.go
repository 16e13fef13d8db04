package pgstore

import (
	"crypto/sha256"
	"encoding/binary"
)

// lockID is the advisory lock for a name. Processes of different versions share
// a database, so it must never change. A collision only delays a message.
func lockID(kind, name string) int64 {
	sum := sha256.Sum256([]byte("backstop:" + kind + ":" + name))
	return int64(binary.BigEndian.Uint64(sum[:]) >> 1)
}
