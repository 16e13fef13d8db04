package amqpx

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/backstop/backstop/broker"
)

// tlsConfig reads the URL's files at every dial, so that they can be renewed.
func (d *dialer) tlsConfig(address string) (*tls.Config, error) {
	config := cmp.Or(d.TLS.Clone(), &tls.Config{})
	host, _, _ := net.SplitHostPort(address)
	config.ServerName = cmp.Or(config.ServerName, d.uri.ServerName, host)
	if file := d.uri.CACertFile; file != "" && config.RootCAs == nil {
		pem, err := os.ReadFile(file)
		if err != nil {
			return nil, fmt.Errorf("read cacertfile: %w", err)
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("cacertfile %q holds no certificate in PEM", file)
		}
	}
	if d.uri.CertFile != "" && len(config.Certificates) == 0 {
		pair, err := tls.LoadX509KeyPair(d.uri.CertFile, d.uri.KeyFile)
		if err != nil {
			return nil, fmt.Errorf("read certfile and keyfile: %w", err)
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}

func explainTLS(err error) error {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("%w: give the broker's authority in Config.TLS or cacertfile, and use a name that its certificate has", err)
	}
	if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Op == "remote error" {
		return fmt.Errorf("%w: %w: check the client certificate", broker.ErrDenied, err)
	}
	return fmt.Errorf("%w: the TLS handshake broke off (%w): check that this is the port for amqps://", broker.ErrUnavailable, err)
}
