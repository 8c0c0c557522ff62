package pool

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const maxHandshakeReply = 4 << 10

// A Refusal is a server's error reply to a command that sets up a connection.
type Refusal struct{ Command, Reply string }

func (r *Refusal) Error() string { return fmt.Sprintf("%s was refused: %q", r.Command, r.Reply) }

// handshake puts a new connection in the state that its target calls for. On
// failure it closes conn.
func handshake(ctx context.Context, conn net.Conn, target Target) (net.Conn, error) {
	if !target.RESP3 && !target.Replica && target.Access == (routing.Access{}) {
		return conn, nil
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
	ready, err := secure(ctx, conn, target)
	if err == nil {
		err = setUp(ready, target)
	}
	if !stop() && err == nil {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return ready, nil
}

func secure(ctx context.Context, conn net.Conn, target Target) (net.Conn, error) {
	if !target.Access.Secure {
		return conn, nil
	}
	host, _, _ := net.SplitHostPort(target.Address) // a unix socket has a server_name
	config, err := target.Access.TLS.Config(host)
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
func setUp(conn net.Conn, target Target) error {
	var codec protocol.Codec = resp.NewCodec(protocol.Limits{})
	if target.Protocol == protocol.Memcached {
		codec = memcache.NewCodec(protocol.Limits{})
	}
	commands, err := setUpCommands(target)
	if err != nil {
		return err
	}
	if len(commands) == 0 && target.Access.Secure {
		// In TLS 1.3 only a read shows that the server turned our certificate down.
		if _, err := roundTrip(conn, codec, codec.Heartbeat()); err != nil {
			return fmt.Errorf("TLS: %w", err)
		}
	}
	for _, words := range commands {
		failure, err := roundTrip(conn, codec, resp.AppendCommand(nil, words...))
		if err != nil {
			return fmt.Errorf("%s: %w", words[0], err)
		}
		if failure != "" {
			// A server that does not know AUTH quotes its arguments.
			failure, _, _ = strings.Cut(failure, ", with args")
			return &Refusal{Command: words[0], Reply: failure}
		}
	}
	return nil
}

func setUpCommands(target Target) (commands [][]string, err error) {
	if auth := target.Access.Auth; auth != (routing.Auth{}) {
		password, err := auth.Open()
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

// roundTrip sends one request, and returns the reply's text if that is an error.
func roundTrip(conn net.Conn, codec protocol.Codec, request []byte) (failure string, err error) {
	reply, failed, err := exchangeWith(conn, codec, request)
	if failed {
		failure = strings.TrimPrefix(strings.TrimSpace(string(reply)), "-")
	}
	return failure, err
}

func exchangeWith(conn net.Conn, codec protocol.Codec, request []byte) (reply []byte, failed bool, err error) {
	if _, err := conn.Write(request); err != nil {
		return nil, false, err
	}
	var exchange protocol.Exchange
	exchange.Expect(protocol.Pong) // any RESP value will do
	reply = make([]byte, maxHandshakeReply)
	for filled, scanned := 0, 0; filled < len(reply); {
		n, err := conn.Read(reply[filled:])
		if n == 0 && err != nil {
			return nil, false, err
		}
		filled += n
		n, done, err := codec.Scan(&exchange, reply[scanned:filled])
		switch scanned += n; {
		case err != nil:
			return nil, false, err
		case done:
			return reply[:scanned], exchange.Failed, nil
		}
	}
	return nil, false, fmt.Errorf("the reply is over %d bytes", maxHandshakeReply)
}
