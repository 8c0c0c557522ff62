// Package bulk works on many keys at a time over blocking connections, for the sweeps
// that features run off the event loops.
package bulk

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// NewClient returns a client with the limits of a sweep.
func NewClient() *pool.Client {
	return &pool.Client{
		Timeout:  10 * time.Second,
		MaxIdle:  900 * time.Millisecond, // a server's shortest idle timeout is a second
		MaxReply: math.MaxInt32,          // a reply may hold a server's largest value
	}
}

// Connect returns a connection with those limits, which the caller must close.
func Connect(ctx context.Context, place routing.Place) (*pool.Conn, error) {
	conn, err := NewClient().Dial(ctx, pool.TargetAt(place))
	return conn, Blame(place, err)
}

// Name is a server's name in the routing document.
func Name(place routing.Place) string { return place.Pool.Servers[place.Server].Name }

// Blame names a server in an error, if there is one.
func Blame(place routing.Place, err error) error {
	if err == nil {
		return nil
	}
	return &ServerError{place, err}
}

// A ServerError is a failure of one server.
type ServerError struct {
	Place routing.Place
	Err   error
}

func (e *ServerError) Error() string { return fmt.Sprintf("server %q: %v", Name(e.Place), e.Err) }
func (e *ServerError) Unwrap() error { return e.Err }

// Each works on all items, so many at a time, and returns the error of the first in
// the list that had one.
func Each[T any](items []T, atOnce int, work func(T) error) error {
	errs, slots := make([]error, len(items)), make(chan struct{}, atOnce)
	var working sync.WaitGroup
	for i, item := range items {
		slots <- struct{}{}
		working.Go(func() {
			errs[i] = work(item)
			<-slots
		})
	}
	working.Wait()
	return cmp.Or(errs...)
}
