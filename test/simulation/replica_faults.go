package simulation

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	storage "github.com/cacheproxy/cacheproxy/internal/stage/store"
	"github.com/cacheproxy/cacheproxy/test/history"
)

var replicaFaults = []move{
	{weight: 1, play: hangReplicas, optional: true},
	{weight: 1, play: cutProxyOff},
	{weight: 1, play: restartServer, optional: true},
	{weight: 1, play: func(w *world) bool { return w.oneIn(3) && killProxy(w) }, optional: true},
	{weight: 2, play: losePatience, optional: true},
	{weight: 8, play: timeOutHung},
	{weight: 2, play: resumeServer},
	{weight: 1, play: restoreLink},
	{weight: 2, play: deliverStray},
	{weight: 2, play: endOrphan},
	{weight: 4, play: expireLease},
}

// pickVictims picks a server or a whole zone. It is slow to while one is absent, so that some return.
func (w *world) pickVictims() []*server {
	r, view := &w.replication, w.store.newest()
	if view == nil || !w.oneIn(3+8*len(view.Plan.Replication.Absences)) {
		return nil
	}
	zone := r.victim
	if r.hardship == anything {
		zone = w.anyOf(zones)
	}
	w.seen["fault"]++
	struck := slices.DeleteFunc(slices.Clone(w.servers), func(s *server) bool { return w.zoneOf(s) != zone })
	if w.oneIn(2) {
		s, _ := pick(w, struck, nil)
		return []*server{s}
	}
	return struck
}

func hangReplicas(w *world) bool {
	struck := w.pickVictims()
	for _, s := range struck {
		s.hung = true
		w.logf("%s hangs", s.name)
	}
	return struck != nil
}

// cutProxyOff is a partition that other proxies do not see, or only a broken connection.
func cutProxyOff(w *world) bool {
	p, _ := pick(w, w.proxies, nil)
	struck, staysDown := w.pickVictims(), !w.oneIn(3)
	for _, l := range p.links {
		if slices.Contains(struck, l.server) {
			w.fail(l, staysDown)
		}
	}
	return struck != nil
}

// restartServer has one come back empty before any probe fails. A plain pool promises
// nothing then, and nor does one whose first document was edited before its first probe.
func restartServer(w *world) bool {
	s, ok := pick(w, w.pickVictims(), func(s *server) bool {
		plain := func(view *plan.View) bool { return view.Table.Pool(poolName).Replication == nil }
		edited := w.store.newest().Plan.Routing != w.store.plans[0].Plan.Routing
		return !slices.ContainsFunc(w.store.plans[w.oldestPlanInUse():], plain) && (!edited || !w.takenAsItWas(s))
	})
	if !ok {
		return false
	}
	w.seen["restart"]++
	w.logf("%s restarts", s.name)
	for _, l := range w.links() {
		if l.server == s {
			w.fail(l, l.down)
		}
	}
	w.strays = slices.DeleteFunc(w.strays, func(l *link) bool { return l.server == s })
	for _, p := range w.proxies {
		if p.refill != nil {
			w.cutOff(p.refill.routine)
		}
		if p.sweep != nil {
			w.cutOff(p.sweep.routine)
		}
	}
	for _, e := range w.orphans {
		w.cutOff(e)
	}
	if w.beginRun(s); w.takenAsItWas(s) {
		w.preload(s) // nobody answers for what it held before the fleet first saw it
	}
	return true
}

// takenAsItWas reports whether a server has been in the pool from the start, and never probed.
func (w *world) takenAsItWas(s *server) bool {
	return !slices.ContainsFunc(w.store.plans, func(view *plan.View) bool {
		pool := view.Table.Pool(poolName)
		for i := range pool.Servers {
			if w.listed(pool, i) == s {
				return !view.Plan.Replication.Unprobed(pool.ServerID(i))
			}
		}
		return true
	})
}

// oldestPlanInUse is an index in the store's plans.
func (w *world) oldestPlanInUse() int {
	oldest := len(w.store.plans) - 1
	for _, p := range w.proxies {
		if p.started() {
			oldest = min(oldest, int(p.drained().Number)-1)
		} else {
			oldest = min(oldest, p.nextPlan)
		}
	}
	return oldest
}

// losePatience times one read out. It stays in flight.
func losePatience(w *world) bool {
	var calls []*call
	for _, l := range w.links() {
		calls = slices.Concat(calls, l.requests, l.replies)
	}
	c, ok := pick(w, calls, func(c *call) bool { return c.impatient })
	if ok {
		done := c.done
		c.impatient, c.done, w.cause = false, func(stage.Result) {}, c.cause
		w.seen["fault"]++
		w.seen["short wait that ran out"]++
		w.logf("%s is slow with %s", c.link.name, brief(c.wire))
		done(stage.Result{Err: &pool.Error{Failure: pool.Timeout, Message: "slow"}})
	}
	return ok
}

// evictReplica takes a key from a follower.
// For anything, it takes it from any server.
func evictReplica(w *world) bool {
	view := w.store.newest()
	if view == nil {
		return false
	}
	key, pool := w.anyOf(slices.Concat(storedKeys, w.extraKeys)), view.Table.Pool(poolName)
	holders := pool.Holders(nil, []byte(key))
	if w.replication.hardship != anything {
		holders = holders[1:]
	} else if !slices.Contains(keys, key) && !w.oneIn(10) { // nothing puts the others back
		return false
	}
	i, ok := pick(w, holders, nil)
	if ok {
		w.listed(pool, i).do("md "+key+"\r\n", protocol.Meta)
		w.logf("%s evicts %s", pool.Servers[i].Name, key)
	}
	return ok
}

// A serverRun makes a real server look like a new process: it has a pid of its own, and
// counts tokens from one. So tokens collide, between servers and across restarts.
type serverRun struct {
	pid       int
	lastToken uint64 // of the real server, when the run began
}

func (w *world) beginRun(s *server) {
	run := w.replication.runs[s]
	if !w.replicas.hidesRestarts {
		run.pid++
	}
	reply := string(s.do("ms token 0 c\r\n\r\n", protocol.Meta))
	run.lastToken = must(strconv.ParseUint(strings.Trim(reply, "HD c\r\n"), 10, 64))
	w.empty(s)
}

// stats has a time that does not matter, since placeholders are dated on their way.
func (r *serverRun) stats() []byte {
	return fmt.Appendf(nil, "STAT pid %d\r\nSTAT uptime 1\r\nSTAT time 2000000000\r\nEND\r\n", r.pid)
}

func (w *world) processOf(s *server) plan.Process {
	return storage.ParseStats(w.replication.runs[s].stats()).Process()
}

var (
	tokenSent  = regexp.MustCompile(`^(?:m[sd] [^\r]* C|cas \w+ \d+ \d+ \d+ )(\d+)`)
	tokenShown = regexp.MustCompile(`^(?:(?:VA|HD)[^\r]* c|VALUE \w+ \d+ \d+ )(\d+)`)
	// dependsOnItem matches the clients' writes that would take a placeholder for a value.
	dependsOnItem = regexp.MustCompile(`^(?:add|append|incr|touch) (\w+) [^-]`)
)

func mapToken(pattern *regexp.Regexp, text []byte, change func(uint64) uint64) []byte {
	at := pattern.FindSubmatchIndex(text)
	if at == nil {
		return text
	}
	token := change(must(strconv.ParseUint(string(text[at[2]:at[3]]), 10, 64)))
	return slices.Concat(text[:at[2]], strconv.AppendUint(nil, token, 10), text[at[3]:])
}

func serveAsRun(w *world, s *server, c *call, wire []byte) []byte {
	run := w.replication.runs[s]
	if bytes.HasPrefix(wire, []byte("stats")) {
		return run.stats()
	}
	if late := c.env == nil; late {
		w.replication.lateAt = w.now
	} else if match := dependsOnItem.FindSubmatch(wire); match != nil && (placeholder{server: s, key: string(match[1])}).isThere() {
		w.breach(&history.Op{Kind: history.Write, Key: string(match[1])}, "%s ran on a placeholder", brief(wire))
	}
	reply := s.exchange(mapToken(tokenSent, wire, func(token uint64) uint64 { return token + run.lastToken }), &c.exchange)
	return mapToken(tokenShown, reply, func(token uint64) uint64 { return token - run.lastToken })
}
