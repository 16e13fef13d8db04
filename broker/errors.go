package broker

import "errors"

// The errors that adapters wrap. Test for them with errors.Is.
var (
	// ErrUnroutable means that a publish reached no queue.
	ErrUnroutable = errors.New("no queue is bound for the message")
	// ErrRefused means that the broker declined a publish, as a full queue does.
	ErrRefused = errors.New("the broker refused the message")
	// ErrInvalid means that a message is past a limit or malformed, so that
	// sending it again cannot help.
	ErrInvalid = errors.New("invalid message")
	// ErrNotFound means that a queue or an exchange does not exist.
	ErrNotFound = errors.New("not found")
	// ErrDenied means that the account lacks a right.
	ErrDenied = errors.New("access denied")
	// ErrMismatch means that an object exists with another type or arguments.
	ErrMismatch = errors.New("exists with other settings")
	// ErrUnavailable means that the broker could not be reached, or did not
	// answer. A publish that fails this way may still have arrived.
	ErrUnavailable = errors.New("the broker is unavailable")
	// ErrClosed means that the adapter has been closed.
	ErrClosed = errors.New("the broker adapter is closed")
)
