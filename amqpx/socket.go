package amqpx

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	readBuffer = 64 << 10
	// maxBacklog is how much may await writing before publishers wait.
	maxBacklog = 256 << 10
)

var errHungUp = errors.New("the broker hung up")

// socket is a connection whose Write never blocks. The client library writes
// under its locks and without a context, so a broker that stopped reading would
// otherwise hang every caller. One goroutine does the writing, and whatever has
// gathered meanwhile leaves in one system call.
//
// It has no SetReadDeadline, which the library would wake a goroutine to call
// for every frame. It watches for silence itself.
type socket struct {
	conn    net.Conn
	raw     io.Closer // beneath TLS, whose own Close writes and so can block
	reader  frames
	silence atomic.Int64 // a time.Duration
	wake    chan struct{}
	closed  chan struct{}

	mu      sync.Mutex
	backlog []byte
	taken   chan struct{} // closed when the writer takes the backlog; nil if nobody waits
	err     error
}

func newSocket(conn net.Conn, raw io.Closer, logger *slog.Logger) *socket {
	s := &socket{conn: conn, raw: raw, wake: make(chan struct{}, 1), closed: make(chan struct{})}
	s.reader.in, s.reader.logger = bufio.NewReaderSize(readerFunc(s.fill), readBuffer), logger
	go s.writeLoop()
	return s
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func (s *socket) Read(p []byte) (int, error) { return s.reader.Read(p) }

// expectTrafficWithin makes a longer silence end the connection.
func (s *socket) expectTrafficWithin(d time.Duration) {
	s.silence.Store(int64(d))
	s.extendDeadline()
}

func (s *socket) extendDeadline() {
	if d := time.Duration(s.silence.Load()); d > 0 {
		_ = s.conn.SetReadDeadline(time.Now().Add(d)) // Fails only where the read will.
	}
}

func (s *socket) fill(p []byte) (int, error) {
	s.extendDeadline()
	n, err := s.conn.Read(p)
	switch {
	case err == nil:
		return n, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		err = fmt.Errorf("no heartbeat from the broker for %v", time.Duration(s.silence.Load()))
	case errors.Is(err, io.EOF):
		err = errHungUp
	}
	s.fail(err)
	return n, s.failure()
}

func (s *socket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return 0, s.err
	}
	if len(s.backlog) == 0 {
		signal(s.wake)
	}
	s.backlog = append(s.backlog, p...)
	return len(p), nil
}

// awaitRoom waits until the backlog is small, or the socket closed.
func (s *socket) awaitRoom(ctx context.Context) error {
	for {
		s.mu.Lock()
		if len(s.backlog) < maxBacklog || s.err != nil {
			s.mu.Unlock()
			return nil
		}
		if s.taken == nil {
			s.taken = make(chan struct{})
		}
		taken := s.taken
		s.mu.Unlock()
		select {
		case <-taken:
		case <-s.closed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (s *socket) writeLoop() {
	var batch []byte
	for {
		select {
		case <-s.wake:
		case <-s.closed:
			return
		}
		// Goroutines that are ready to run add their frames first. If there are
		// none, this costs no time, as a timer would.
		runtime.Gosched()
		s.mu.Lock()
		batch, s.backlog = s.backlog, batch[:0]
		if s.taken != nil {
			close(s.taken)
			s.taken = nil
		}
		s.mu.Unlock()
		if _, err := s.conn.Write(batch); err != nil {
			// The reader finds out too, after any last words of the broker.
			return
		}
		if cap(batch) > 4*maxBacklog {
			batch = nil
		}
	}
}

func (s *socket) Close() error {
	s.fail(net.ErrClosed)
	return nil
}

func (s *socket) fail(err error) {
	s.mu.Lock()
	first := s.err == nil
	if first {
		s.err, s.backlog = err, nil
	}
	s.mu.Unlock()
	if first {
		close(s.closed)
		s.raw.Close()
	}
}

// failure returns what closed the socket, or nil.
func (s *socket) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// signal wakes the goroutine that reads c, which has room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
