package amqpx

import (
	"io"
	"net"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
)

// relay stands between a client and the broker, as a node's address does.
type relay struct {
	address string
	url     string
	frozen  atomic.Bool
	refuse  atomic.Bool
	thawed  chan struct{}

	mu    sync.Mutex
	conns []net.Conn
}

func newRelay(t *testing.T, brokerURL string) *relay {
	t.Helper()
	u, err := url.Parse(brokerURL)
	must(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	target := u.Host
	u.Host = listener.Addr().String()
	r := &relay{address: u.Host, url: u.String(), thawed: make(chan struct{})}
	t.Cleanup(func() {
		listener.Close()
		close(r.thawed)
		r.cut()
	})
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			r.serve(in, target)
		}
	}()
	return r
}

func (r *relay) serve(in net.Conn, target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.refuse.Load() {
		in.Close()
		return
	}
	out, err := net.Dial("tcp", target)
	if err != nil {
		in.Close()
		return
	}
	r.conns = append(r.conns, in, out)
	go r.pump(in, out)
	go r.pump(out, in)
}

func (r *relay) pump(to, from net.Conn) {
	defer to.Close()
	_, _ = io.Copy(to, readerFunc(func(p []byte) (int, error) {
		n, err := from.Read(p)
		if r.frozen.Load() {
			<-r.thawed
		}
		return n, err
	}))
}

// cut ends the connections that there are.
func (r *relay) cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.conns {
		c.Close()
	}
	r.conns = nil
}
