package redismove

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

// cmd spells each argument as fmt does, but for bytes, lists of them, and the
// values of earlier replies.
func cmd(name string, args ...any) pool.Request {
	words := [][]byte{[]byte(name)}
	for _, arg := range args {
		switch arg := arg.(type) {
		case []byte:
			words = append(words, arg)
		case [][]byte:
			words = append(words, arg...)
		case resp.Value:
			words = append(words, arg.Bytes())
		default:
			words = append(words, fmt.Append(nil, arg))
		}
	}
	return pool.Command(words...)
}

// pipeline returns every reply, and the first that is an error as one too.
func pipeline(ctx context.Context, conn *pool.Conn, commands ...pool.Request) ([]resp.Value, error) {
	raw, err := conn.Do(ctx, commands...)
	replies := make([]resp.Value, len(raw))
	for i, reply := range raw {
		replies[i] = reply
	}
	return replies, cmp.Or(err, firstError(replies))
}

func firstError(replies []resp.Value) error {
	for _, reply := range replies {
		if err := reply.Err(); err != nil {
			return err
		}
	}
	return nil
}

// isReply reports whether err is an error reply that starts with one of prefixes.
func isReply(err error, prefixes ...string) bool {
	reply, ok := errors.AsType[resp.Error](err)
	return ok && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(string(reply), prefix) })
}

// classify marks the error replies that another attempt would meet again.
func classify(err error) error {
	switch {
	case isReply(err, "ERR DUMP payload version"):
		return fmt.Errorf("%w: %w; an older Redis cannot load the values of a newer one", move.ErrImpossible, err)
	case isReply(err, "OOM"):
		return fmt.Errorf("%w: there is no room: %w", move.ErrImpossible, err)
	case isReply(err, "NOPERM", "ERR unknown", "ERR The user executing", "ERR ACL failure", "ERR Protocol error", "ERR Bad data format"):
		return fmt.Errorf("%w: %w", move.ErrImpossible, err)
	}
	return err
}

// A server is a source or a destination. Its errors name it.
type server struct {
	place  routing.Place
	client *pool.Client
}

func newServer(place routing.Place) server { return server{place, bulk.NewClient()} }

// use keeps to one connection throughout work.
func (s *server) use(ctx context.Context, work func(*pool.Conn) error) error {
	err := s.client.Use(ctx, pool.TargetAt(s.place), work)
	return s.blame(cmp.Or(ctx.Err(), err))
}

func (s *server) blame(err error) error { return bulk.Blame(s.place, err) }

func (s *server) ask(ctx context.Context, commands ...pool.Request) (replies []resp.Value, err error) {
	err = s.use(ctx, func(conn *pool.Conn) error {
		replies, err = pipeline(ctx, conn, commands...)
		return err
	})
	return replies, err
}

func (s *server) do(ctx context.Context, name string, args ...any) (resp.Value, error) {
	replies, err := s.ask(ctx, cmd(name, args...))
	if err != nil {
		return nil, err
	}
	return replies[0], nil
}

// Close implements move.Source.
func (s *server) Close() { s.client.Close() }
