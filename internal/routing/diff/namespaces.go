package diff

import (
	"errors"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Renaming is a namespace pattern that an edit adds or removes, so that the keys which
// match it get other names on the servers.
type Renaming struct {
	Pool    string          `json:"pool"` // in the old table
	Pattern routing.Pattern `json:"pattern"`
	Added   bool            `json:"added,omitempty"`
}

// Revives reports whether a key on a server, which no client can reach before the edit,
// would bring back old values after it.
func (r Renaming) Revives(stored []byte) bool {
	base, version := protocol.CutVersion(stored)
	switch {
	case !r.Added:
		return version == nil && r.Pattern.Match(base) > 0 && !protocol.IsReserved(base)
	case string(version) != protocol.VersionRecord:
		return false
	}
	// A name that was shortened no longer shows its pattern, and is revived only if its start fits.
	if shortened := protocol.IsVersioned(base); shortened {
		return r.Pattern.Meets(string(routing.KeptPrefix(base)))
	}
	return r.Pattern.Match(base) == len(base)
}

var errRenamesAndMoves = errors.New("the edit both moves keys and changes which keys are in namespaces; make those two edits")

// Renamings compares the namespaces of the pools that have the same keys before and after
// an edit: by their name, by a server, or by a prefix. The result is always in one order.
func Renamings(from, to *routing.Table) (all []Renaming) {
	if !from.HasNamespaces() && !to.HasNamespaces() {
		return nil
	}
	compare := func(was, is *routing.Pool, prefix string) {
		for _, rule := range slices.Concat(was.Namespaces, is.Namespaces) {
			r := Renaming{was.Name, rule.Pattern, is.Namespaces.Has(rule.Pattern)}
			if r.Added != was.Namespaces.Has(r.Pattern) && was.Protocol == is.Protocol && r.Pattern.Meets(prefix) && !slices.Contains(all, r) {
				all = append(all, r)
			}
		}
	}
	prefixes := slices.Concat([]string{""}, from.Prefixes(), to.Prefixes())
	prefixes = slices.Compact(slices.Sorted(slices.Values(prefixes)))
	for _, was := range from.Pools {
		if is := to.Pool(was.Name); is != nil {
			for _, prefix := range prefixes {
				compare(was.Route([]byte(prefix)), is.Route([]byte(prefix)), prefix)
			}
		}
	}
	users := map[routing.ServerID][]*routing.Pool{}
	for _, place := range to.Places() {
		users[place.ID()] = append(users[place.ID()], place.Pool)
	}
	for _, place := range from.Places() {
		for _, is := range users[place.ID()] {
			compare(place.Pool, is, "")
		}
	}
	return all
}
