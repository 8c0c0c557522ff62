package mcrouter

import (
	"cmp"
	"slices"
	"strings"
)

// copies is what a route keeps of each key: the shards that every set reaches.
// One makes a plain pool, and several a replicated one.
type copies struct {
	kept    []*shardSet     // the first is the one whose values clients see
	retired []*shardSet     // the side of a warm-up that is left out
	whole   map[string]bool // the addresses of the servers that have every key
}

// hold reports whether a request that goes to some shards finds its key there.
func (k *copies) hold(s *shardSet) bool {
	return slices.Contains(k.kept, s) || !slices.ContainsFunc(s.servers, func(server *sourceServer) bool { return !k.whole[server.address] })
}

func (k *copies) lack(s *shardSet) bool { return !k.hold(s) }

// strangers returns those of some shards that are neither kept nor known to be left out.
func (k *copies) strangers(shards []*shardSet) []*shardSet {
	return slices.DeleteFunc(without(shards, k.retired), k.hold)
}

// findCopies refuses a route unless all its operations agree on where a key is.
func (c *converter) findCopies(r *route) (*copies, error) {
	get, set := r[opGet], r[opSet]
	for _, op := range []int{opSet, opGet} {
		if f := r[op]; !f.routed() {
			return nil, f.at.errorf("%s cannot be converted: %s has no route, and a pool takes every command", f.kind, operations[op].name)
		}
	}
	if len(set.maybe) > 0 {
		return nil, set.at.errorf("%s cannot be converted: it sends a set to a server of its own choice, so a key has no one place", set.kind)
	}
	k := &copies{kept: set.sure, whole: map[string]bool{}}
	if get.warmUp != nil {
		c.retireOneSide(k, r)
	}
	read := slices.DeleteFunc(get.all(), func(s *shardSet) bool { return !slices.Contains(k.kept, s) })
	k.kept = distinct(read, k.kept)
	for _, s := range k.kept {
		k.whole[s.servers[0].address] = k.whole[s.servers[0].address] || s.single()
	}
	if len(k.kept) == 0 {
		return nil, get.at.errorf("%s cannot be converted: neither side of its WarmUpRoute gets every write", get.kind)
	}
	var unrouted, partial []string
	for op, f := range r {
		name := operations[op].name
		if !f.routed() {
			unrouted = append(unrouted, name)
			continue
		}
		if err := c.checkFlow(k, op, f, set.standIns); err != nil {
			return nil, err
		}
		if !operations[op].reads && len(without(k.kept, f.sure)) > 0 {
			partial = append(partial, name)
		}
	}
	if len(unrouted) > 0 {
		at := r[slices.IndexFunc(r[:], func(f flow) bool { return !f.routed() })].at
		c.note(at, "%s had no route, and so reached no server; now they work", strings.Join(unrouted, ", "))
	}
	if len(partial) > 0 {
		c.note(set.at, "%s reached only some of a key's copies; now every write reaches them all", strings.Join(partial, ", "))
	}
	return k, nil
}

// retireOneSide keeps the warm side of a warm-up if that gets every write, since it then
// has all the keys. Otherwise only the cold side can be trusted.
func (c *converter) retireOneSide(k *copies, r *route) {
	w := r[opGet].warmUp
	missed := ""
	for op, f := range r {
		if !operations[op].reads && f.routed() && len(without(w.warm, f.sure)) > 0 {
			missed = cmp.Or(missed, operations[op].name)
		}
	}
	switch {
	case len(without(w.warm, w.cold)) == 0:
	case missed == "":
		k.kept, k.retired = w.warm, without(distinct(w.cold, k.kept), w.warm)
		c.note(w.at, "WarmUpRoute: its warm side, %s, gets every write, so it serves alone and no key starts cold. "+
			"To move to other servers, edit the pool, and the keys follow; for a local tier, see near_cache", list(w.warm))
		c.step(w.at, "writes no longer go to %s; flush those servers before you go back to mcrouter, or add them to a pool", list(k.retired))
	default:
		k.retired = without(w.warm, w.cold)
		k.kept = without(k.kept, k.retired)
		c.step(w.at, "WarmUpRoute: %s does not reach its warm side, %s, so the values there may be old and it is left out. "+
			"Keys that are not yet on the cold side, %s, start cold: let the warm-up finish before you switch, and do not go back to it",
			missed, list(k.retired), list(w.cold))
	}
}

// checkFlow takes the stand-ins of the route's sets, to which other writes may also go.
func (c *converter) checkFlow(k *copies, op int, f flow, standIns []*shardSet) error {
	name, first := operations[op].name, f.sure
	if len(first) == 0 {
		first = f.maybe
	}
	found := slices.ContainsFunc(f.sure, k.hold) || operations[op].reads && slices.ContainsFunc(f.maybe, k.hold) || !slices.ContainsFunc(first, k.lack)
	switch strangers := without(k.strangers(first), standIns); {
	case len(strangers) > 0 || !found:
		return f.at.errorf("%s cannot be converted: %s goes to %s, but the keys are on %s, and a pool takes every command for its keys",
			f.kind, name, list(distinct(strangers, slices.DeleteFunc(slices.Clone(first), k.hold))), list(k.kept))
	case op == opDelete && len(without(k.kept, f.sure)) > 0:
		return f.at.errorf("%s cannot be converted: sets reach %s and deletes may not, so reading it would bring back deleted values",
			f.kind, list(without(k.kept, f.sure)))
	}
	if extra := k.strangers(f.sure); len(extra) > 0 {
		c.note(f.at, "%s: %s also went to %s; now only diverted keys go there, and they start absent", f.kind, name, list(extra))
	}
	if unwritten := without(k.strangers(distinct(f.maybe, f.standIns)), standIns); len(unwritten) > 0 {
		c.step(f.at, "%s falls back on %s, which gets no sets, so its values may be old and it is left out. Keys that only it has start cold", f.kind, list(unwritten))
	}
	return nil
}

// list names a few shards.
func list(shards []*shardSet) string {
	const most = 4
	var names []string
	for _, s := range shards[:min(len(shards), most)] {
		names = append(names, s.String())
	}
	if len(shards) > most {
		names = append(names, "others")
	} else if len(shards) == 0 {
		return "no server"
	}
	return strings.Join(names, " and ")
}
