package amqpx

import (
	"errors"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"
)

const urlForm = "amqp://user:password@host:5672/vhost"

// parseURL quotes nothing of raw in its errors: in a malformed URL, any part may
// be a piece of the password.
func parseURL(raw string) (amqp.URI, url.Values, error) {
	raw = strings.TrimSpace(raw)
	scheme, rest, _ := strings.Cut(raw, "://")
	if !strings.EqualFold(scheme, "amqp") && !strings.EqualFold(scheme, "amqps") {
		return amqp.URI{}, nil, errors.New("the broker's URL must start with amqp:// or amqps://, as in " + urlForm)
	}
	end := strings.IndexAny(rest, "/?#")
	cutShort := end >= 0 && strings.Contains(rest[end:], "@")
	u, err := url.Parse(raw)
	if err != nil || cutShort || strings.ContainsAny(raw, " #") || strings.Contains(u.Host, ",") {
		return amqp.URI{}, nil, errors.New("the broker's URL is malformed: write " + urlForm +
			", with one host, and percent-encode any space or @ / ? # % in the user, password or vhost")
	}
	uri, err := amqp.ParseURI(raw)
	if err != nil || !isPort(uri.Port) || uri.ConnectionTimeout < 0 {
		return amqp.URI{}, nil, errors.New("the broker's URL has a bad number: check its port, heartbeat, connection_timeout and channel_max")
	}
	if len(uri.Vhost) > maxName {
		return amqp.URI{}, nil, fmt.Errorf("the broker's URL has a vhost over %d bytes", maxName)
	}
	return uri, u.Query(), nil
}

// parseAddresses returns the URL's address and the others, each with a port.
func parseAddresses(uri amqp.URI, others []string) ([]string, error) {
	addresses := []string{net.JoinHostPort(uri.Host, strconv.Itoa(uri.Port))}
	for i, address := range others {
		address = strings.TrimSpace(address)
		host, port, err := net.SplitHostPort(address)
		if err != nil {
			host, port = strings.Trim(address, "[]"), strconv.Itoa(uri.Port)
		}
		if n, _ := strconv.Atoi(port); !isPort(n) || host == "" || strings.ContainsAny(host, "@/, ") {
			return nil, fmt.Errorf("Config.Addresses[%d] must be host or host:port: the account and the vhost come from Config.URL", i)
		}
		addresses = append(addresses, net.JoinHostPort(host, port))
	}
	return addresses, nil
}

func isPort(n int) bool { return n > 0 && n < 1<<16 }
