package pool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// logInToMemcached sends the text login only to a server that asks for it, since to
// any other it is a set with the password for its value.
func logInToMemcached(ctx context.Context, conn *Conn, auth routing.Auth) error {
	password, err := auth.Open(credentials.FromContext(ctx))
	if err != nil {
		return fmt.Errorf("login: %w", err)
	}
	reply, err := askForLine(ctx, conn, []byte(memcache.LoginProbe))
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, syscall.ECONNRESET):
		return fmt.Errorf("login: it hung up on the text protocol, as memcached does with -S, which takes only SASL "+
			"over the binary protocol; the proxy needs text, so use -Y instead: %w", err)
	case err == nil && reply == memcache.Unauthenticated:
		reply, err = askForLine(ctx, conn, memcache.Login(auth.Username, password.Current().Reveal()))
	}
	switch {
	case err != nil:
		return fmt.Errorf("login: %w", err)
	case reply != memcache.LoggedIn && reply != "END\r\n":
		return &Refusal{Command: "the login", Reply: strings.TrimSpace(reply)}
	}
	return conn.err // set if ctx ended with the last reply
}

func askForLine(ctx context.Context, conn *Conn, wire []byte) (reply string, err error) {
	err = conn.Lines(ctx, wire, func(line []byte) (more bool) {
		reply = string(line)
		return false
	})
	return reply, err
}
