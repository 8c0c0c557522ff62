package fleet

import (
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"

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
	roster   string // a prefix
	routing  string
}

func newKeys(prefix string) keys {
	prefix = strings.TrimRight(prefix, "/")
	return keys{
		root: prefix, election: prefix + "/election/", members: prefix + "/members/", order: prefix + "/order",
		plan: prefix + "/plan", roster: prefix + "/roster/", routing: prefix + "/routing",
	}
}

// through returns the end of a range whose last key is key.
func through(key string) string { return key + "\x00" }

// A census is the decoded content of a fleet's keys. It decodes only what has
// changed, since a barrier among 500 proxies brings 500 changes.
type census struct {
	Survey
	planErr error

	keys     keys
	planFrom *mvccpb.KeyValue
	decoded  map[*mvccpb.KeyValue]plan.Member
}

func (c *census) refresh(stored map[string]*mvccpb.KeyValue) {
	if kv := stored[c.keys.plan]; kv != c.planFrom {
		c.planFrom = kv
		c.Plan, c.planErr = decodePlan(kv)
	}
	c.Document = plan.Document{}
	if kv := stored[c.keys.routing]; kv != nil {
		c.Document = plan.Document{Revision: kv.ModRevision, Text: string(kv.Value)}
	}

	c.Order = nil
	if kv := stored[c.keys.order]; kv != nil {
		c.Order, _ = plan.Decode[plan.Order](kv.Value) // one that cannot be read is none
	}

	var oldest *mvccpb.KeyValue
	decoded := make(map[*mvccpb.KeyValue]plan.Member, len(stored))
	c.Leader, c.Members, c.Vanished = "", make([]plan.Member, 0, len(stored)), nil
	for key, kv := range stored {
		switch id, isMember := strings.CutPrefix(key, c.keys.members); {
		case strings.HasPrefix(key, c.keys.roster):
			if id := key[len(c.keys.roster):]; stored[c.keys.members+id].GetLease() == 0 {
				c.Vanished = append(c.Vanished, decodeRosterEntry(id, kv))
			}
		case kv.Lease == 0: // no proxy stands behind it
		case isMember:
			member, ok := c.decoded[kv]
			if !ok {
				member = decodeMember(id, kv)
			}
			decoded[kv] = member
			c.Members = append(c.Members, member)
		case strings.HasPrefix(key, c.keys.election) && (oldest == nil || kv.CreateRevision < oldest.CreateRevision):
			oldest, c.Leader = kv, string(kv.Value)
		}
	}
	c.decoded = decoded
	slices.SortFunc(c.Members, func(a, b plan.Member) int { return strings.Compare(a.ID, b.ID) })
	slices.SortFunc(c.Vanished, func(a, b plan.RosterEntry) int { return strings.Compare(a.ID, b.ID) })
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
