package etcd

import (
	"maps"
	"slices"
	"sort"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// keys is a fleet's layout in etcd. Those under root sort in this order, so one
// range holds them all, and one watch delivers their changes as they happened.
type keys struct {
	root     string
	election string // a prefix
	members  string // a prefix
	order    string
	plan     string
	change   string
	census   string
	resolved string
	roster   string // a prefix
	routing  string
	// standby is a prefix, which no survey or leader's watch carries.
	standby string
	// versions is the history's prefix. It sorts last, so no survey or watch carries it.
	versions string
}

func newKeys(prefix string) keys {
	prefix = strings.TrimRight(prefix, "/")
	return keys{
		root: prefix, election: prefix + "/election/", members: prefix + "/members/", order: prefix + "/order",
		plan: prefix + "/plan", change: prefix + "/plan-change", census: prefix + "/plan-size", resolved: prefix + "/resolved",
		roster: prefix + "/roster/", routing: prefix + "/routing", standby: prefix + "/standby/", versions: prefix + "/versions/",
	}
}

// through returns the end of a range whose last key is key.
func through(key string) string { return key + "\x00" }

// absent is a transaction's condition that there is no such key.
func absent(key string) clientv3.Cmp { return clientv3.Compare(clientv3.CreateRevision(key), "=", 0) }

func byKey(list []*mvccpb.KeyValue) map[string]*mvccpb.KeyValue {
	stored := make(map[string]*mvccpb.KeyValue, len(list))
	for _, kv := range list {
		stored[string(kv.Key)] = kv
	}
	return stored
}

// A decoder makes a Survey of a fleet's keys. It edits that in place, key by key,
// since a barrier among 2,000 proxies brings 2,000 changes.
type decoder struct {
	fleet.Survey
	planErr error

	keys keys
	// leaderFrom is the oldest candidate's key.
	leaderFrom                *mvccpb.KeyValue
	writtenFrom, resolvedFrom *mvccpb.KeyValue
}

// refresh decodes all of stored afresh.
func (d *decoder) refresh(stored map[string]*mvccpb.KeyValue) {
	*d = decoder{keys: d.keys, Survey: fleet.Survey{Members: []plan.Member{}}}
	for _, key := range slices.Sorted(maps.Keys(stored)) {
		d.note(stored, key)
	}
}

// note takes in one key that has changed, or gone.
func (d *decoder) note(stored map[string]*mvccpb.KeyValue, key string) {
	switch kv := stored[key]; {
	case strings.HasPrefix(key, d.keys.members):
		id := key[len(d.keys.members):]
		var member *plan.Member
		if kv.GetLease() != 0 { // else no proxy stands behind it
			member = new(decodeMember(id, kv))
			member.ID = id
		}
		d.Members = setByID(d.Members, id, member, func(m *plan.Member) string { return m.ID })
		d.noteVanished(stored, id)
	case strings.HasPrefix(key, d.keys.roster):
		d.noteVanished(stored, key[len(d.keys.roster):])
	case strings.HasPrefix(key, d.keys.election):
		d.noteCandidate(stored, key)
	case key == d.keys.plan:
		d.Plan, d.planErr = decodePlan(kv)
	case key == d.keys.order:
		d.Order, _ = plan.Decode[plan.Order](kv.GetValue()) // one that cannot be read is none
	case key == d.keys.routing, key == d.keys.resolved:
		d.refreshDocument(stored[d.keys.routing], stored[d.keys.resolved])
	}
}

func (d *decoder) noteVanished(stored map[string]*mvccpb.KeyValue, id string) {
	var entry *plan.RosterEntry
	if kv := stored[d.keys.roster+id]; kv != nil && stored[d.keys.members+id].GetLease() == 0 {
		entry = new(decodeRosterEntry(id, kv))
	}
	d.Vanished = setByID(d.Vanished, id, entry, func(e *plan.RosterEntry) string { return e.ID })
}

func (d *decoder) noteCandidate(stored map[string]*mvccpb.KeyValue, key string) {
	if key == string(d.leaderFrom.GetKey()) {
		d.leaderFrom, d.Leader = nil, ""
		for other := range stored {
			if strings.HasPrefix(other, d.keys.election) {
				d.keepOldest(stored[other])
			}
		}
	}
	d.keepOldest(stored[key])
}

func (d *decoder) keepOldest(kv *mvccpb.KeyValue) {
	if kv.GetLease() != 0 && (d.leaderFrom == nil || kv.CreateRevision < d.leaderFrom.CreateRevision) {
		d.leaderFrom, d.Leader = kv, string(kv.Value)
	}
}

// setByID puts an item in a sorted list, or takes out the one with that ID if item is nil.
func setByID[T plan.Member | plan.RosterEntry](list []T, id string, item *T, idOf func(*T) string) []T {
	i, found := sort.Find(len(list), func(i int) int { return strings.Compare(id, idOf(&list[i])) })
	switch {
	case found && item == nil:
		return slices.Delete(list, i, i+1)
	case found:
		list[i] = *item
	case item != nil:
		return slices.Insert(list, i, *item)
	}
	return list
}

func decodePlan(kv *mvccpb.KeyValue) (*plan.Plan, error) {
	if kv == nil {
		return nil, nil
	}
	return plan.Decode[plan.Plan](kv.Value)
}

// decodeMember takes a record it cannot read for a proxy that has drained nothing.
func decodeMember(id string, kv *mvccpb.KeyValue) plan.Member {
	member, err := plan.Decode[plan.Member](kv.Value)
	if err != nil {
		return plan.Member{ID: id}
	}
	return *member
}

// decodeRosterEntry takes a record it cannot read for a claim that nothing confirms.
func decodeRosterEntry(id string, kv *mvccpb.KeyValue) plan.RosterEntry {
	entry, err := plan.Decode[plan.RosterEntry](kv.Value)
	if err != nil {
		entry = &plan.RosterEntry{}
	}
	entry.ID = id
	return *entry
}
