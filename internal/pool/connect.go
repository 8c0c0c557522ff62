package pool

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	dialTimeout       = 2 * time.Second
	maxHandshakeReply = 4 << 10
)

const noPrimary = "has no known primary: no sentinel that answers knows the name, or the server that they name is not a working primary"

var errNoPrimary = errors.New("the master " + noPrimary)

// Resolver looks up host names; *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// connect opens a socket that is ready for commands, for a Backend or a Client. It
// also returns the address that a host name led to.
func connect(ctx context.Context, resolver Resolver, target Target) (net.Conn, netip.Addr, error) {
	conn, peer, err := dialSocket(ctx, resolver, target)
	if err != nil || !target.RESP3 && !target.Replica && target.Access == (routing.Access{}) {
		return conn, peer, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	ready, err := secure(ctx, conn, target)
	if err == nil {
		err = setUp(ctx, newConn(ready, target.Protocol, maxHandshakeReply), target)
	}
	if err != nil {
		_ = conn.Close()
		return nil, peer, err
	}
	return ready, peer, nil
}

func dialSocket(ctx context.Context, resolver Resolver, target Target) (net.Conn, netip.Addr, error) {
	if target.unresolved() {
		return nil, netip.Addr{}, errNoPrimary
	}
	dialer := net.Dialer{Timeout: dialTimeout}
	host, port, named := target.hostName()
	if !named {
		conn, err := dialer.DialContext(ctx, target.Network, target.Address)
		return conn, netip.Addr{}, err
	}
	peers, err := resolve(ctx, resolver, host)
	for _, peer := range peers {
		var conn net.Conn
		if conn, err = dialer.DialContext(ctx, target.Network, net.JoinHostPort(peer.String(), port)); err == nil {
			return conn, peer, nil
		}
	}
	return nil, netip.Addr{}, err
}

func resolve(ctx context.Context, resolver Resolver, host string) ([]netip.Addr, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	peers, err := resolver.LookupNetIP(ctx, "ip", host)
	if err == nil && len(peers) == 0 {
		err = errors.New("the name has no address")
	}
	for i, peer := range peers {
		peers[i] = peer.Unmap()
	}
	return peers, err
}

// A Refusal is a server's error reply to a command that sets up a connection.
type Refusal struct{ Command, Reply string }

func (r *Refusal) Error() string { return fmt.Sprintf("%s was refused: %q", r.Command, r.Reply) }

func secure(ctx context.Context, conn net.Conn, target Target) (net.Conn, error) {
	if !target.Access.Secure {
		return conn, nil
	}
	host, _, _ := net.SplitHostPort(target.Address) // a unix socket has a server_name
	config, err := target.Access.TLS.Config(credentials.FromContext(ctx), host)
	if err == nil {
		conn, err = netloop.Secure(ctx, conn, tls.Client, config)
	}
	if err != nil {
		return nil, fmt.Errorf("TLS: %w", err)
	}
	return conn, nil
}

// setUp waits for each reply before the next command, so that a failed AUTH can
// never leave a connection in the wrong database.
func setUp(ctx context.Context, conn *Conn, target Target) error {
	if auth := target.Access.Auth; target.Protocol == protocol.Memcached && auth != (routing.Auth{}) {
		return logInToMemcached(ctx, conn, auth)
	}
	commands, err := setUpCommands(credentials.FromContext(ctx), target)
	if err != nil {
		return err
	}
	if len(commands) == 0 && target.Access.Secure {
		// In TLS 1.3 only a read shows that the server turned our certificate down.
		if _, err := conn.Do(ctx, Request{Wire: conn.codec.Heartbeat(), Shape: protocol.Pong}); err != nil {
			return fmt.Errorf("TLS: %w", err)
		}
	}
	for _, words := range commands {
		_, err := conn.Command(ctx, words...)
		if reply, refused := errors.AsType[resp.Error](err); refused {
			// A server that does not know AUTH quotes its arguments.
			text, _, _ := strings.Cut(string(reply), ", with args")
			return &Refusal{Command: words[0], Reply: text}
		} else if err != nil {
			return fmt.Errorf("%s: %w", words[0], err)
		}
	}
	return conn.err // set if ctx ended with the last reply
}

func setUpCommands(keyring *credentials.Keyring, target Target) (commands [][]string, err error) {
	if auth := target.Access.Auth; auth != (routing.Auth{}) {
		password, err := auth.Open(keyring)
		if err != nil {
			return nil, fmt.Errorf("AUTH: %w", err)
		}
		words := []string{"AUTH"}
		if auth.Username != "" {
			words = append(words, auth.Username)
		}
		commands = append(commands, append(words, password.Current().Reveal()))
	}
	if target.RESP3 {
		commands = append(commands, []string{"HELLO", "3"})
	}
	if database := target.Access.Database; database != 0 {
		commands = append(commands, []string{"SELECT", strconv.Itoa(database)})
	}
	if target.Cluster && target.Replica {
		commands = append(commands, []string{"READONLY"})
	}
	return commands, nil
}
