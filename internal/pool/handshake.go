package pool

import (
	"fmt"
	"net"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

const maxHandshakeReply = 4 << 10

// handshake puts a new connection in the state that its target calls for.
func handshake(conn net.Conn, target Target) error {
	if !target.RESP3 {
		return nil
	}
	if err := conn.SetDeadline(time.Now().Add(dialTimeout)); err != nil {
		return err
	}
	if err := setUp(conn, "HELLO", "3"); err != nil {
		return err
	}
	return conn.SetDeadline(time.Time{})
}

// setUp runs one RESP command, and fails on an error reply.
func setUp(conn net.Conn, words ...string) error {
	if _, err := conn.Write(redcon.AppendAny(nil, words)); err != nil {
		return err
	}
	var exchange protocol.Exchange
	codec, reply := resp.NewCodec(protocol.Limits{}), make([]byte, maxHandshakeReply)
	for filled, scanned := 0, 0; filled < len(reply); {
		n, err := conn.Read(reply[filled:])
		if err != nil {
			return fmt.Errorf("%s: %w", words[0], err)
		}
		filled += n
		n, done, err := codec.Scan(&exchange, reply[scanned:filled])
		switch scanned += n; {
		case err != nil:
			return fmt.Errorf("%s: %w", words[0], err)
		case done && exchange.Failed:
			return fmt.Errorf("%s was refused: %q", words[0], reply[1:scanned-len("\r\n")])
		case done:
			return nil
		}
	}
	return fmt.Errorf("%s: the reply is over %d bytes", words[0], maxHandshakeReply)
}
