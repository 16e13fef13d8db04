package amqpx

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/backstop/backstop/broker"
)

// login returns who logs in, for errors, and how.
func (d *dialer) login(ctx context.Context) (user string, auth amqp.Authentication, err error) {
	user, password := d.uri.Username, d.uri.Password
	if d.Credentials != nil {
		fetched, err := bounded(ctx, func() (a amqp.PlainAuth, err error) {
			a.Username, a.Password, err = d.Credentials(ctx)
			return a, err
		}, nil)
		if err != nil {
			return "", nil, fmt.Errorf("%w: fetch credentials: %w", broker.ErrUnavailable, err)
		}
		user, password = fetched.Username, fetched.Password
	}
	switch d.mechanism {
	case "EXTERNAL":
		return "the client certificate", &amqp.ExternalAuth{}, nil
	case "AMQPLAIN":
		auth = &amqp.AMQPlainAuth{Username: user, Password: password}
	default:
		auth = &amqp.PlainAuth{Username: user, Password: password}
	}
	return fmt.Sprintf("user %q", user), auth, nil
}

// askWhy has the broker announce a refused login. Otherwise it hangs up after
// three seconds, which looks like an outage. The client library overwrites the
// capabilities that it is given, and asks for the response between that and
// sending them.
type askWhy struct {
	amqp.Authentication
	properties amqp.Table
}

func (a askWhy) Response() string {
	if capabilities, ok := a.properties["capabilities"].(amqp.Table); ok {
		capabilities["authentication_failure_close"] = true
	}
	return a.Authentication.Response()
}

// explainHandshake needs the socket's own error, since the client library takes
// any connection that drops during the handshake for a refused login.
func (d *dialer) explainHandshake(err, socketErr error, user string) error {
	if errors.Is(err, amqp.ErrSASL) {
		return fmt.Errorf("%w: the broker does not offer %s: add it to auth_mechanisms in rabbitmq.conf (EXTERNAL also needs the plugin rabbitmq_auth_mechanism_ssl and a client certificate)", broker.ErrDenied, d.mechanism)
	}
	if e, ok := errors.AsType[*amqp.Error](err); ok && e.Server {
		switch {
		case e.Code == amqp.AccessRefused:
			return fmt.Errorf("%w: the broker refused the login of %s: %s", broker.ErrDenied, user, e.Reason)
		case e.Code == amqp.NotAllowed && !strings.Contains(e.Reason, "connection limit"):
			return fmt.Errorf("%w: %s cannot open vhost %q: %s", broker.ErrDenied, user, d.uri.Vhost, e.Reason)
		}
		return explainClose(e)
	}
	if alert, ok := errors.AsType[*net.OpError](socketErr); ok && alert.Op == "remote error" {
		return explainTLS(socketErr)
	}
	if errors.Is(socketErr, net.ErrClosed) {
		socketErr = nil // The library closed it, and err says why.
	}
	hint := "check that this is the port for " + d.uri.Scheme + "://"
	if d.uri.Scheme == "amqps" {
		// In TLS 1.3 a client learns only now that its certificate was refused.
		hint = "check the client certificate"
	}
	return fmt.Errorf("%w: the handshake broke off (%w): %s", broker.ErrUnavailable, cmp.Or(socketErr, err), hint)
}
