package simulation

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/copies"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// mortalSuffix ends each value that has the short TTL.
const mortalSuffix = "-mortal"

var (
	copyName  = regexp.MustCompile(protocol.ReservedPrefix + `(copy|bar):\S+`)
	clearCopy = regexp.MustCompile(`^(\*2\r\n\$3\r\nDEL\r\n\$\d+\r\n|delete |md )` + protocol.ReservedPrefix)
)

func hotKeyScenario() *scenario {
	return &scenario{
		features: func(p *proxy) []stage.Feature { return []stage.Feature{p.copyFeature()} },
		setUp:    func(w *world) { w.setUpHotKeys(nil) },
		steps:    2500,
		ttls:     []time.Duration{0, 0, 0, longTTL, shortTTL},
		moves: slices.Concat(faultMoves, stuckCopyMoves, []move{
			{weight: 2, play: changeLoad},
			{weight: 1, play: editHotKeys, optional: true},
			{weight: 1, play: evictCopy, optional: true},
			{weight: 4, play: expireKey},
		}),
		onLead: []func(*world, *leader.Input){noteRetirement},
		onSend: []func(*world, *call){watchCopies},
	}
}

// setUpHotKeys sets a short timeout, since a write spends steps on its wait for a stuck copy.
func (w *world) setUpHotKeys(pinned []string) {
	pool := testbed.Pool{Name: poolName, Protocol: string(w.protocol), Servers: w.addrs()[:3], Settings: hotKeySettings("copy", pinned)}
	w.edit(pool.With("timeout: 200ms"))
}

type hotKeyState struct {
	recent   []storedCopy // the last that were sent anything
	all      []storedCopy // each copy and tombstone that may exist
	trackers map[*proxy]*copies.Tracker
}

type storedCopy struct {
	server *server
	name   string
}

func (p *proxy) copyFeature() stage.Feature {
	h := &p.world.hotKeys
	if h.trackers == nil {
		h.trackers = map[*proxy]*copies.Tracker{}
	}
	h.trackers[p] = copies.NewTracker("")
	return h.trackers[p].Feature()
}

func hotKeySettings(mode string, pinned []string) []string {
	return []string{fmt.Sprintf("hot_keys: {mode: %s, copy_ttl: 1h, pinned: [%s]}", mode, strings.Join(pinned, ", "))}
}

// changeLoad has a proxy report each key as cold, warm, viral or write-hot.
func changeLoad(w *world) bool {
	p, _ := pick(w, w.proxies, nil)
	report := plan.Report{Pool: poolName, Total: plan.Load{Reads: 10_000}}
	for _, key := range keys {
		load, _ := pick(w, []plan.Load{{}, {}, {}, {Reads: 2000}, {Reads: 50_000}, {Reads: 5000, Writes: 50_000}}, nil)
		report.Total = report.Total.Plus(load)
		report.Keys = append(report.Keys, plan.KeyLoad{Key: []byte(key), Load: load})
	}
	w.store.member(p).Reports = []plan.Report{report}
	w.logf("%s reports loads of %v and %v", p.id, report.Keys[0].Load, report.Keys[1].Load)
	return true
}

func editHotKeys(w *world) bool {
	if !w.oneIn(3) {
		return false
	}
	pool := w.store.pool
	pool.Settings = slices.Concat(
		slices.DeleteFunc(slices.Clone(pool.Settings), func(s string) bool { return strings.HasPrefix(s, "hot_keys:") }),
		hotKeySettings(w.anyOf([]string{"copy", "copy", "copy", "detect", "off"}), keys[:w.random.IntN(len(keys)+1)]))
	w.edit(pool)
	return true
}

func watchCopies(w *world, c *call) {
	stored := storedCopy{c.link.server, string(copyName.Find(c.wire))}
	if stored.name == "" {
		return
	}
	h := &w.hotKeys
	h.recent = append(h.recent[max(0, len(h.recent)-8):], stored)
	if !slices.Contains(h.all, stored) {
		h.all = append(h.all, stored)
	}
}

func (w *world) drop(c storedCopy) {
	w.logf("%s expires", brief(c.name))
	c.server.do(w.deletes(c.name)[0], protocol.Single)
}

// evictCopy removes a copy, a placeholder or a tombstone, as its TTL or a full server would.
func evictCopy(w *world) bool {
	c, ok := pick(w, w.hotKeys.recent, nil)
	if ok {
		w.drop(c)
	}
	return ok
}

// expireKey ends a short TTL at the owner. No proxy is told, so there must be no
// copy.
func expireKey(w *world) bool {
	view, key := w.store.newest(), keys[0]
	if view == nil {
		return false
	}
	owner := w.owner(view, key)
	read := w.reads(key)[0]
	value := w.value(owner.do(read, w.parse([]byte(read)).Command.Shape, key))
	acknowledged := func(op *history.Op) bool {
		return op.Kind == history.Write && op.Value == value && op.End != 0 && !op.Failed
	}
	if !strings.HasSuffix(value, mortalSuffix) || !slices.ContainsFunc(w.ops, acknowledged) {
		return false
	}
	w.seen["expiry"]++
	w.logf("%s expires at its owner", value)
	owner.do(w.deletes(key)[0], protocol.Single)
	w.record(history.Op{Kind: history.Delete, Key: key, Start: w.now, End: w.now, Via: "its TTL"})
	return true
}

func noteRetirement(w *world, in *leader.Input) {
	if in.Plan != nil && strings.Contains(describeHotKeys(in.Plan), string(plan.CopyRetiring)) {
		w.seen["run that retires a copy"] = 1
	}
}

func describeHotKeys(p *plan.Plan) (text string) {
	for _, key := range p.HotKeys {
		text += fmt.Sprintf(" %s%v", key.Key, key.Copies)
	}
	return text
}
