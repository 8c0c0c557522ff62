package copies

import (
	"bytes"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// tombstoneUse is how long a tombstone lets writes through. Then it expires, and is put anew.
const tombstoneUse = 24 * time.Hour

// A tombstone is a key on a hot key's owner that stops the fills of one copy. With it,
// writes go on when that copy can be neither cleared nor retired, as while etcd is down.
//
// A fill looks for the tombstone after it has put its placeholder, and before it reads
// the owner. A write looks at it after the owner has answered. Say that it finds one
// older than a copy can last. A fill that found none either looked before it was put,
// and what it stored has expired; or looked after it was lost, and read what was written.
//
// Nobody renews a tombstone, so what is left of its life tells any proxy its age.
type tombstone struct {
	name []byte
	host *host // nil while out of service, during an upgrade and in a replicated pool; fills then do without
}

func (s *holder) tombstoneFor(p *plan.Plan, key plan.HotKey, c plan.Copy) tombstone {
	name := bytes.Replace(plan.CopyKey(key.Pool, key.Key, c.Promotion), []byte("copy:"), []byte("bar:"), 1)
	index := s.pool.Place(key.Key)
	if s.pool.IsCluster() { // where a server takes only the names of its own slots
		name = fmt.Appendf(name, "{%s}", s.pool.ScriptTag(key.Key))
		index = s.pool.Place(name)
	}
	// Reads of a replicated pool must not depend on one server, and an outdated proxy looks for none.
	if !p.Upgraded() || s.pool.Replication != nil || p.Outage(key.Pool, s.pool.Servers[index].Name) != nil {
		return tombstone{name: name}
	}
	return tombstone{name, &s.hosts[index]}
}

func (s *holder) tombstoneLife() time.Duration {
	return (s.staleness + tombstoneUse).Truncate(time.Second)
}

func (s *holder) putTombstone(c *replica) {
	if t := c.tombstone; t.host != nil {
		c.tombstoned = true
		s.records.Reserve(t.name, s.tombstoneLife()).Run(t.host, nil)
	}
}

// askIfEmpty finds out whether a copy has had a tombstone for so long that it holds
// nothing. It reports false, and does not call then, if there is no point in asking.
func (s *holder) askIfEmpty(c *replica, then func(empty bool)) bool {
	// Under an earlier plan the tombstone's server may have been out, and fills did without.
	if c.tombstone.host == nil || s.env.Now()-s.since <= s.staleness {
		return false
	}
	s.dialect.TTL(c.tombstone.name).Run(c.tombstone.host, func(reply store.Reply) {
		then(s.tombstoneLife()-reply.MaxLife() > s.staleness)
	})
	return true
}

// removeTombstones removes those that this loop put, for copies that env's plan has ended.
func (k *hotKey) removeTombstones(env stage.Env, table *routing.Table) {
	for _, c := range k.copies {
		if !c.over || !c.tombstoned || c.tombstone.host == nil {
			continue
		}
		if places := table.PlacesOf(c.tombstone.host.place.ID()); len(places) > 0 {
			k.dialect.Delete(c.tombstone.name).Run(env.Server(places[0].Pool, places[0].Server), nil)
		}
	}
}
