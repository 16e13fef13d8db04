package amqpx

import (
	"context"
	"crypto/tls"
	"log/slog"
	"time"

	stock "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp"
	"go.opentelemetry.io/otel/metric"

	"github.com/backstop/backstop/broker"
)

// Config says how to reach RabbitMQ and what to set up there. Only URL is required.
type Config struct {
	// URL is amqp://user:password@host:port/vhost, or amqps:// for TLS. It may
	// have the query parameters cacertfile, certfile, keyfile,
	// server_name_indication, auth_mechanism, heartbeat, connection_timeout and
	// channel_max. The fields below override them.
	URL string
	// Addresses are the cluster's other nodes, as host or host:port. They are
	// tried in turn after URL's, and share the rest of it.
	Addresses []string
	// Topology is set up before Dial returns.
	Topology broker.Topology

	// Credentials is called at every dial, so that a rotated secret needs no
	// restart. The default is the user and password in URL.
	Credentials func(ctx context.Context) (user, password string, err error)
	// TLS is for an amqps URL. The default trusts the system's authorities.
	TLS *tls.Config
	// ExternalAuth logs in with the client certificate, by SASL EXTERNAL.
	ExternalAuth bool
	// ConnectionName is shown by the broker, followed by "consume" or "publish".
	// The default is the program's name.
	ConnectionName string
	// Heartbeat is rounded up to whole seconds. A connection that has been silent
	// for two of them is replaced. The default is 10 s.
	Heartbeat time.Duration
	// DialTimeout bounds one attempt at one address. The default is 10 s.
	DialTimeout time.Duration
	// WaitForBroker makes Dial keep trying an unreachable broker for as long as
	// its context allows. By default it tries each address once.
	WaitForBroker bool

	// PublishTimeout bounds a publish, waiting for a connection included. The
	// default is 30 s.
	PublishTimeout time.Duration
	// Marshaler may be any of watermill-amqp's. A message that it cannot read is
	// parked as undecodable. The default is [Marshaler].
	Marshaler stock.Marshaler
	// Logger defaults to slog.Default().
	Logger *slog.Logger
	// MeterProvider defaults to OpenTelemetry's global one.
	MeterProvider metric.MeterProvider
}
