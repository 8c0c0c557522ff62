package pool

import (
	"context"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

type scopeKey struct{}

// NewScope returns the context from which all of one member's work descends. A
// connection made under it takes its secrets from keyring, and is closed by end even
// if it lies idle in a Client. So members in one process share nothing, and leave nothing.
func NewScope(keyring *credentials.Keyring) (scope context.Context, end context.CancelFunc) {
	life, end := context.WithCancel(context.Background())
	return credentials.NewContext(context.WithValue(life, scopeKey{}, life), keyring), end
}

// OrUnscoped returns scope, or for nil one that has no secrets and no end.
func OrUnscoped(scope context.Context) context.Context {
	if scope == nil {
		return context.Background()
	}
	return scope
}

func (c *Conn) closeWithScope(ctx context.Context) {
	if life, ok := ctx.Value(scopeKey{}).(context.Context); ok {
		c.leaveScope = context.AfterFunc(life, func() { _ = c.socket.Close() })
	}
}
