package simulation

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// copyLife is longer than any copy lasts under hotKeySettings.
const copyLife = 2*time.Hour + time.Minute

var stuckCopyMoves = []move{
	{weight: 12, play: reportCopies},
	{weight: 2, play: forgiveServer},
}

// stuckCopyScenario often cuts one proxy from the server of a copy. Unless heard,
// the leader never learns of it, as when etcd is down.
func stuckCopyScenario(heard bool) *scenario {
	s := hotKeyScenario()
	s.setUp = func(w *world) { w.setUpHotKeys(keys) }
	s.steps, s.ttls, s.briskClock = 1200, []time.Duration{0}, heard
	s.moves = []move{
		{weight: 4, play: cutFromCopy},
		{weight: 8, play: writeWhileCut},
		{weight: 40, play: startRead},
		{weight: 2, play: deliverStray},
		{weight: 1, play: evictCopy, optional: true},
	}
	if heard {
		s.moves = slices.Concat(s.moves, stuckCopyMoves, []move{{weight: 1, play: restoreLink}, {weight: 20, play: hurryCutProxy}})
	} else {
		s.moves = append(s.moves, move{weight: 2, play: outliveCopies}, move{weight: 30, play: awaitTimer})
	}
	s.onSend = append(s.onSend, watchStuckWrites)
	return s
}

func reportCopies(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool {
		t := w.hotKeys.trackers[p]
		return t != nil && !reflect.DeepEqual(t.Report(), w.store.member(p).Copies)
	})
	if ok {
		report := w.hotKeys.trackers[p].Report()
		w.store.member(p).Copies = report
		w.logf("%s reports plan %d applied, and stuck copies %v", p.id, report.Applied.Number, report.Stuck)
	}
	return ok
}

// forgiveServer needs no reason: a probe may pass just before the server fails again.
func forgiveServer(w *world) bool {
	p, ok := pick(w, w.proxies, func(p *proxy) bool { return len(w.store.member(p).Copies.Unreachable) > 0 })
	if ok {
		id, _ := pick(w, w.store.member(p).Copies.Unreachable, nil)
		w.hotKeys.trackers[p].Forgive(id)
		w.logf("%s finds a server reachable", p.id)
	}
	return ok
}

// cutFromCopy takes a link down, one at a time, to a server that does not own the
// run's favourite key.
func cutFromCopy(w *world) bool {
	if _, cut := w.cutProxy(); cut || len(w.hotKeys.all) == 0 {
		return false
	}
	l, ok := pick(w, w.links(), func(l *link) bool { return l.server != w.owner(w.store.newest(), keys[w.keyHabit%len(keys)]) })
	if ok {
		w.fail(l, true)
	}
	return ok
}

func (w *world) cutProxy() (*proxy, bool) {
	return pick(w, w.proxies, func(p *proxy) bool { return slices.ContainsFunc(p.links, func(l *link) bool { return l.down }) })
}

// writeWhileCut writes through the proxy that is cut, if no write is under way.
func writeWhileCut(w *world) bool {
	p, ok := w.cutProxy()
	if !ok || slices.ContainsFunc(w.requests, func(r *request) bool { return r.Kind != history.Read }) {
		return false
	}
	all := w.proxies
	defer func() { w.proxies = all }()
	w.proxies = []*proxy{p}
	return startWrite(w)
}

// hurryCutProxy has it deal with the leader while the others hear nothing, which
// choosing evenly among the proxies would seldom do.
func hurryCutProxy(w *world) bool {
	p, ok := w.cutProxy()
	if !ok {
		return false
	}
	all := w.proxies
	defer func() { w.proxies = all }()
	w.proxies = []*proxy{p}
	reportCopies(w)
	refreshLeader(w)
	lead(w)
	deliverPlan(w)
	return awaitTimer(w)
}

// outliveCopies lets so much time pass on the servers too that every copy expires,
// and every tombstone ages.
func outliveCopies(w *world) bool {
	if !w.oneIn(3) {
		return false
	}
	w.now += copyLife
	w.logf("all copies expire")
	for _, stored := range w.hotKeys.all {
		s, name := stored.server, stored.name
		switch {
		case !isTombstone([]byte(name)):
			s.do(w.deletes(name)[0], protocol.Single)
		case w.protocol == protocol.Redis:
			s.do(testbed.Command("EVAL", "return redis.call('PEXPIRE', KEYS[1], redis.call('PTTL', KEYS[1]) - ARGV[1])",
				"1", name, fmt.Sprint(copyLife.Milliseconds())), protocol.Single)
		default:
			left, _ := strconv.Atoi(strings.Trim(string(s.do("mg "+name+" t\r\n", protocol.Meta)), "HD t\r\n"))
			s.do(fmt.Sprintf("touch %s %d\r\n", name, left-int(copyLife.Seconds())), protocol.Single)
		}
	}
	return true
}

func isTombstone(wire []byte) bool {
	return bytes.Contains(wire, []byte(protocol.ReservedPrefix+"bar:"))
}

// watchStuckWrites counts the writes that were acknowledged although a delete of
// theirs never ran.
func watchStuckWrites(w *world, c *call) {
	r := c.cause
	if r == nil || r.Kind == history.Read || !clearCopy.Match(c.wire) || !c.link.down || r.heard != nil {
		return
	}
	r.heard = func([]byte) {
		if c.link.down {
			w.seen["write acknowledged without a copy's server"]++
		}
	}
}
