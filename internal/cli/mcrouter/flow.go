package mcrouter

import (
	"cmp"
	"slices"
	"time"
)

type operation struct {
	name  string // as an OperationSelectorRoute spells it
	reads bool
}

var operations = [...]operation{
	opGet: {"get", true}, opSet: {"set", false}, opDelete: {"delete", false},
	{"add", false}, {"replace", false}, {"append", false}, {"prepend", false}, {"cas", false},
	{"incr", false}, {"decr", false}, {"touch", false}, {"gets", true}, {"gat", true}, {"gats", true},
}

const (
	opGet = iota
	opSet
	opDelete
)

// otherOperations may be named too, but follow no route here.
var otherOperations = map[string]string{
	"lease-get": noLeases, "lease-set": noLeases,
	"metaget":  "there is no metaget; memcached's own mg and me work",
	"flushall": "flush_all empties every server, and needs allow: [flush] on the listener",
	"flushre":  "there is no flush_regex",
}

const noLeases = "there is no lease-get or lease-set; stampede.lease and stampede.fence do their work for plain gets and sets"

// A route is what a tree of mcrouter's routes comes to: where each operation goes.
type route [len(operations)]flow

// A flow is where the requests of one operation go. With no shards it goes nowhere.
type flow struct {
	// at is the outermost route that shapes it, and kind is that route's type.
	at   *value
	kind string

	sure     []*shardSet // each gets every request
	maybe    []*shardSet // asked after a miss, or by chance
	standIns []*shardSet // asked after a failure

	failover   *value // the route that has the first stand-in
	standInTTL time.Duration
	warmUp     *warmUp
}

// A warmUp is a WarmUpRoute, with the shards that a read of each side can reach.
type warmUp struct {
	at         *value
	cold, warm []*shardSet
}

// all returns the shards in the order in which they are asked.
func (f flow) all() []*shardSet { return distinct(f.sure, f.maybe, f.standIns) }

func (f flow) routed() bool { return len(f.sure)+len(f.maybe) > 0 }

func distinct[T comparable](lists ...[]T) (all []T) {
	seen := map[T]bool{}
	for _, item := range slices.Concat(lists...) {
		if !seen[item] {
			seen[item], all = true, append(all, item)
		}
	}
	return all
}

func without[T comparable](list, unwanted []T) []T {
	unwanted = distinct(unwanted)
	return distinct(unwanted, list)[len(unwanted):]
}

func routeTo(shards *shardSet, at *value, kind string) *route {
	var r route
	for op := range r {
		r[op] = flow{at: at, kind: kind, sure: []*shardSet{shards}}
	}
	return &r
}

// server returns the one server that gets all of a route's requests, or nil.
func (r *route) server() *sourceServer {
	for _, f := range r {
		if all := f.all(); len(all) != 1 || !all[0].single() || all[0] != r[0].all()[0] {
			return nil
		}
	}
	return r[0].all()[0].servers[0]
}

// A role is what a route makes of one of its children.
type role int

const (
	always role = iota
	perhaps
	onFailure
	never
)

// combine builds a route from its children, of which there is at least one.
func combine(at *value, kind string, children []*route, roleOf func(op, child int) role) *route {
	if len(children) == 1 {
		return children[0]
	}
	var r route
	for op := range r {
		f := flow{at: at, kind: kind}
		for i, child := range children {
			f.add(child[op], roleOf(op, i))
		}
		f.sure, f.maybe, f.standIns = distinct(f.sure), distinct(f.maybe), distinct(f.standIns)
		if len(f.sure) == 0 && len(f.maybe) == 1 { // a choice of one
			f.sure, f.maybe = f.maybe, nil
		}
		r[op] = f
	}
	return &r
}

func (f *flow) add(child flow, as role) {
	switch as {
	case never:
		return
	case always:
		f.sure, f.maybe = append(f.sure, child.sure...), append(f.maybe, child.maybe...)
	case perhaps:
		f.maybe = append(append(f.maybe, child.sure...), child.maybe...)
	case onFailure:
		f.standIns, f.failover = append(append(f.standIns, child.sure...), child.maybe...), cmp.Or(f.failover, f.at)
	}
	if f.failover == nil {
		f.failover, f.standInTTL = child.failover, child.standInTTL
	}
	f.standIns, f.warmUp = append(f.standIns, child.standIns...), cmp.Or(f.warmUp, child.warmUp)
}

func toAll(_, _ int) role { return always }

func toAny(_, _ int) role { return perhaps }

func untilAnswered(_, child int) role {
	if child == 0 {
		return always
	}
	return onFailure
}

// untilFound has reads try each child in turn. Writes go to the first.
func untilFound(op, child int) role {
	switch {
	case child == 0:
		return always
	case operations[op].reads:
		return perhaps
	}
	return never
}
