package etcd

import (
	"slices"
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
		plan: prefix + "/plan", resolved: prefix + "/resolved",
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

// A decoder makes a Survey of a fleet's keys. It decodes only what has
// changed, since a barrier among 500 proxies brings 500 changes.
type decoder struct {
	fleet.Survey
	planErr error

	keys     keys
	planFrom *mvccpb.KeyValue
	decoded  map[*mvccpb.KeyValue]plan.Member

	writtenFrom, resolvedFrom *mvccpb.KeyValue
}

func (d *decoder) refresh(stored map[string]*mvccpb.KeyValue) {
	if kv := stored[d.keys.plan]; kv != d.planFrom {
		d.planFrom = kv
		d.Plan, d.planErr = decodePlan(kv)
	}
	d.refreshDocument(stored[d.keys.routing], stored[d.keys.resolved])

	d.Order = nil
	if kv := stored[d.keys.order]; kv != nil {
		d.Order, _ = plan.Decode[plan.Order](kv.Value) // one that cannot be read is none
	}

	var oldest *mvccpb.KeyValue
	decoded := make(map[*mvccpb.KeyValue]plan.Member, len(stored))
	d.Leader, d.Members, d.Vanished = "", make([]plan.Member, 0, len(stored)), nil
	for key, kv := range stored {
		switch id, isMember := strings.CutPrefix(key, d.keys.members); {
		case strings.HasPrefix(key, d.keys.roster):
			if id := key[len(d.keys.roster):]; stored[d.keys.members+id].GetLease() == 0 {
				d.Vanished = append(d.Vanished, decodeRosterEntry(id, kv))
			}
		case kv.Lease == 0: // no proxy stands behind it
		case isMember:
			member, ok := d.decoded[kv]
			if !ok {
				member = decodeMember(id, kv)
			}
			decoded[kv] = member
			d.Members = append(d.Members, member)
		case strings.HasPrefix(key, d.keys.election) && (oldest == nil || kv.CreateRevision < oldest.CreateRevision):
			oldest, d.Leader = kv, string(kv.Value)
		}
	}
	d.decoded = decoded
	slices.SortFunc(d.Members, func(a, b plan.Member) int { return strings.Compare(a.ID, b.ID) })
	slices.SortFunc(d.Vanished, func(a, b plan.RosterEntry) int { return strings.Compare(a.ID, b.ID) })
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
