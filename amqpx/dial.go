package amqpx

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/backstop/backstop/broker"
)

const (
	defaultHeartbeat   = 10 * time.Second
	defaultDialTimeout = 10 * time.Second
)

// dialer is a Config that has been checked, with its defaults filled in.
type dialer struct {
	Config
	uri       amqp.URI
	addresses []string
	mechanism string
}

func newDialer(c Config) (*dialer, error) {
	uri, query, err := parseURL(c.URL)
	if err != nil {
		return nil, err
	}
	addresses, err := parseAddresses(uri, c.Addresses)
	mistakes := []error{err}
	addIf := func(wrong bool, text string) {
		if wrong {
			mistakes = append(mistakes, errors.New(text))
		}
	}
	mechanism := cmp.Or(strings.ToUpper(query.Get("auth_mechanism")), "PLAIN")
	if c.ExternalAuth {
		mechanism = "EXTERNAL"
	}
	addIf(mechanism != "PLAIN" && mechanism != "AMQPLAIN" && mechanism != "EXTERNAL", "the URL's auth_mechanism must be plain, amqplain or external")
	addIf(uri.Scheme == "amqp" && (c.TLS != nil || mechanism == "EXTERNAL" || uri.CertFile != "" || uri.CACertFile != ""),
		"there are TLS settings, but the URL would connect in the clear: start it with amqps://")
	addIf((uri.CertFile == "") != (uri.KeyFile == ""), "the URL needs both certfile and keyfile, or neither")
	addIf(mechanism == "EXTERNAL" && c.Credentials != nil, "EXTERNAL logs in with the client certificate: unset Config.Credentials")
	addIf(c.Heartbeat < 0 || c.DialTimeout < 0 || c.PublishTimeout < 0, "Config.Heartbeat, DialTimeout and PublishTimeout cannot be negative: use 0 for the default")

	seconds, _ := strconv.Atoi(query.Get("heartbeat"))
	c.Heartbeat = (cmp.Or(c.Heartbeat, time.Duration(seconds)*time.Second, defaultHeartbeat) + time.Second - 1).Truncate(time.Second)
	c.DialTimeout = cmp.Or(c.DialTimeout, time.Duration(uri.ConnectionTimeout)*time.Millisecond, defaultDialTimeout)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	c.ConnectionName = cmp.Or(c.ConnectionName, filepath.Base(os.Args[0]))
	return &dialer{Config: c, uri: uri, addresses: addresses, mechanism: mechanism}, errors.Join(mistakes...)
}

// dial tries each address once, starting with the one at index first.
func (d *dialer) dial(ctx context.Context, role string, first int) (*connection, error) {
	var failures []error
	for i := range d.addresses {
		node := (first + i) % len(d.addresses)
		c, err := d.dialNode(ctx, role, d.addresses[node])
		if err == nil {
			c.node = node
			return c, nil
		}
		failures = append(failures, fmt.Errorf("connect to %s: %w", d.addresses[node], err))
		if ctx.Err() != nil {
			break
		}
	}
	return nil, errors.Join(failures...)
}

func (d *dialer) dialNode(ctx context.Context, role, address string) (*connection, error) {
	ctx, cancel := context.WithTimeout(ctx, d.DialTimeout)
	defer cancel()
	user, auth, err := d.login(ctx)
	if err != nil {
		return nil, err
	}
	s, err := d.openSocket(ctx, address)
	if err != nil {
		return nil, err
	}
	properties := amqp.NewConnectionProperties()
	properties.SetClientConnectionName(d.ConnectionName + " " + role)
	stop := context.AfterFunc(ctx, func() { s.Close() })
	conn, err := amqp.Open(s, amqp.Config{
		SASL: []amqp.Authentication{askWhy{auth, properties}}, Vhost: d.uri.Vhost, ChannelMax: d.uri.ChannelMax,
		Heartbeat: d.Heartbeat, Properties: properties, Locale: "en_US",
	})
	if !stop() {
		return nil, fmt.Errorf("%w: no answer to the handshake: %w", broker.ErrUnavailable, context.Cause(ctx))
	}
	if err != nil {
		defer s.Close()
		return nil, d.explainHandshake(err, s.failure(), user)
	}
	s.reader.frameMax.Store(int64(conn.Config.FrameSize))
	s.expectTrafficWithin(2 * conn.Config.Heartbeat)
	return newConnection(conn, s, address), nil
}

func (d *dialer) openSocket(ctx context.Context, address string) (*socket, error) {
	var secure *tls.Config
	if d.uri.Scheme == "amqps" {
		var err error
		if secure, err = d.tlsConfig(address); err != nil {
			return nil, err
		}
	}
	raw, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", broker.ErrUnavailable, err)
	}
	if secure == nil {
		return newSocket(raw, raw, d.Logger), nil
	}
	conn := tls.Client(raw, secure)
	if err := conn.HandshakeContext(ctx); err != nil {
		raw.Close()
		return nil, explainTLS(err)
	}
	return newSocket(conn, raw, d.Logger), nil
}
