package redismove

import (
	"errors"
	"regexp"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// newSharedBed has the keys move to another database of their server.
func newSharedBed(t *testing.T) *bed {
	t.Parallel()
	address := testbed.Redis(t).Addr
	pool := routing.Pool{Protocol: protocol.Redis, Servers: []routing.Server{{Name: "old", Address: address}, {Name: "new", Address: address}}}
	other := routing.Pool{Protocol: pool.Protocol, Servers: pool.Servers, Access: routing.Access{Database: 1}}
	b := &bed{T: t, from: testbed.DialRedis(t, address), to: testbed.DialRedis(t, address), pool: &pool, newPool: &other, mover: New()}
	b.to.Want("OK", "SELECT", "1")
	return b
}

func TestCopiesToAnotherDatabaseComeToRest(t *testing.T) {
	b := newSharedBed(t)
	b.repeat(1000, `'SET', 'k' .. i, i, 'EX', 5000`)
	b.repeat(1000, `'SADD', 'set', 'm' .. i`)
	b.run("XADD stream 1-1 a b; XGROUP CREATE stream g 0")
	a := b.fill()
	// Each of these shares its round with the echo of the copy before.
	for _, change := range []string{"SET k1 x", "SET k1 y", "EXPIRE k1 9000", "DEL k1", "SET k1 y", "SPOP set", "XREADGROUP GROUP g c STREAMS stream >"} {
		b.run(change)
		b.round(a)
		b.wantEqual(change, "k1", "k2", "set", "stream")
	}
	restores := func() string {
		return regexp.MustCompile(`cmdstat_restore:.*`).FindString(b.to.Do("INFO", "commandstats").Text)
	}
	for range 20 { // a set that is being rehashed dumps in another order each time
		before := restores()
		if b.round(a); restores() == before && len(a.sources[0].echoing.keys) == 0 {
			return
		}
	}
	t.Fatalf("the sweep chases its own writes: %s", restores())
}

func TestALargeKeyDoesNotMoveToAnotherDatabase(t *testing.T) {
	b := newSharedBed(t)
	b.mover = inPieces
	b.run("SETRANGE large 10000 x")
	if _, err := b.try(); !errors.Is(err, move.ErrImpossible) || !strings.Contains(err.Error(), "between databases") {
		t.Fatalf("got %v", err)
	}
}
