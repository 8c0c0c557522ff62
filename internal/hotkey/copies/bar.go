package copies

import (
	"bytes"
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// barUse is how long a bar lets writes through. Then it expires, and is raised anew.
const barUse = 24 * time.Hour

// A bar is a mark on a key's owner that stops the fills of one copy. With it, writes
// go on when that copy can be neither cleared nor retired, as while etcd is down.
//
// A fill looks for the bar after it has put its placeholder, and before it reads the
// owner. A write looks at the bar after the owner has answered. Say that it finds
// one older than a copy can last. A fill that found none either looked before the
// bar was raised, and what it stored has expired; or looked after the bar was lost,
// and read what was written.
//
// Nobody renews a bar, so what is left of its life tells any proxy its age.
type bar struct {
	name []byte
	host *host // nil while out of service; fills then do without
}

func (s *holder) barFor(p *plan.Plan, key plan.HotKey, c plan.Copy) bar {
	name := bytes.Replace(plan.CopyKey(key.Pool, key.Key, c.Promotion), []byte("copy:"), []byte("bar:"), 1)
	index := s.pool.Place(key.Key)
	if s.pool.IsCluster() { // where a server takes only the names of its own slots
		name = fmt.Appendf(name, "{%s}", s.pool.ScriptTag(key.Key))
		index = s.pool.Place(name)
	}
	if p.Outage(key.Pool, s.pool.Servers[index].Name) != nil {
		return bar{name: name}
	}
	return bar{name, &s.hosts[index]}
}

func (s *holder) barLife() time.Duration { return (s.staleness + barUse).Truncate(time.Second) }

func (s *holder) raiseBar(c *replica) {
	if c.bar.host != nil {
		c.barred = true
		req := s.dialect.raiseBar(c.bar.name, s.barLife())
		c.bar.host.Send(stage.Client{}, req.wire, req.shape, func(stage.Result) {})
	}
}

// askIfEmpty finds out whether a copy has been barred for so long that it holds
// nothing. It reports false, and does not call then, if there is no point in asking.
func (s *holder) askIfEmpty(c *replica, then func(empty bool)) bool {
	// Under an earlier plan the bar's server may have been out, and the bar unheeded.
	if c.bar.host == nil || s.env.Now()-s.since <= s.staleness {
		return false
	}
	req := s.dialect.askBar(c.bar.name)
	c.bar.host.Send(stage.Client{}, req.wire, req.shape, func(result stage.Result) {
		left, _ := s.dialect.barLeft(result.Reply)
		then(!failed(result) && s.barLife()-left > s.staleness)
	})
	return true
}

// liftBars removes those that this loop raised, on copies that env's plan has ended.
func (k *hotKey) liftBars(env stage.Env, table *routing.Table) {
	for _, c := range k.copies {
		if !c.over || !c.barred || c.bar.host == nil {
			continue
		}
		if places := table.PlacesOf(c.bar.host.place.ID()); len(places) > 0 {
			req := k.dialect.clear(c.bar.name)
			env.Server(places[0].Pool, places[0].Server).Send(stage.Client{}, req.wire, req.shape, func(stage.Result) {})
		}
	}
}
