package leader

import (
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// Parsed is a routing document with either its table or the reason it has none.
type Parsed struct {
	plan.Document
	Table *routing.Table
	Err   error
}

// Parse compiles a document, unless one of known has the same text.
func Parse(document plan.Document, known ...Parsed) Parsed {
	parsed := Parsed{Document: document}
	if !document.Exists() {
		parsed.Err = errors.New("there is no routing document")
		return parsed
	}
	for _, k := range known {
		if k.Exists() && k.Text == document.Text {
			return Parsed{document, k.Table, k.Err}
		}
	}
	switch size := len(plan.Encode(&plan.Plan{Routing: document})); {
	case !utf8.ValidString(document.Text):
		parsed.Err = errors.New("the document is not UTF-8 text")
	case size > plan.MaxDocumentsSize:
		parsed.Err = fmt.Errorf("the document takes %d bytes in a plan; the limit is %d", size, plan.MaxDocumentsSize)
	default:
		parsed.Table, parsed.Err = routing.Parse([]byte(document.Text))
	}
	return parsed
}

// adoptDocument puts the newest document in force, or rejects it.
func (in *Input) adoptDocument(d *feature.Draft) bool {
	next := d.Next
	handled := in.Plan != nil && in.Plan.Handled(in.Newest.Document)
	// A rejection is final. Otherwise a document that drops a proxy's pool
	// would slip in while that proxy restarts. With no table in force there is
	// nothing to protect, and a proxy that fits the document may yet arrive.
	if handled && next.Routing.Exists() {
		return false
	}
	if err := objection(in); err != nil {
		if handled {
			return false
		}
		// This changes no routing, so it need not wait for the barrier.
		d.Reject(err.Error())
		return true
	}
	if !next.Routing.Exists() {
		if !in.identified() {
			return false
		}
		next.Routing, next.Rejection = in.Newest.Document, nil
		setFirstLevel(next, in.Newest.Table, d.Members)
		return true
	}
	// The rejection was of an earlier document.
	cleared := next.Rejection != nil
	next.Rejection = nil
	if next.Reshard != nil || !d.BarrierPassed() || !in.identified() {
		return cleared
	}
	if d.Table == nil { // there is no table to move keys from
		next.Routing = d.Newest
		return true
	}
	return in.changeTable(d) || cleared
}

// changeTable puts the newest document in force, unless a step has to come first.
func (in *Input) changeTable(d *feature.Draft) bool {
	change, err := diff.Propose(d.Table, in.Newest.Table, d.Homes)
	switch {
	case err != nil:
		d.Reject(err.Error())
	case change.Moves() && in.Findings != nil && in.Findings.Peer != "":
		d.Reject("the edit would move keys, but " + SharedServers(in.Findings.Peer) +
			"; use etcd, stop the others first, or set reshard: swap to let the keys start cold")
	case change.Moves() && d.Shared, HeldBack(d.Plan, d.Members) && len(NeedsUpgrade(change)) > 0,
		slices.ContainsFunc(in.Steps, func(step feature.Step) bool { return step.Blocks != nil && step.Blocks(d, change) }):
		return false
	case !d.HasRoom(feature.Highest):
		d.Reject("the plan has no room for it beside the hot keys and the servers that are out; " +
			"shorten it, or apply it again once they are back")
	case slices.ContainsFunc(in.Steps, func(step feature.Step) bool { return step.Prepare != nil && step.Prepare(d, change) }):
	default:
		d.Next.Routing = d.Newest
	}
	return true
}

// Preview returns the reason that a leader would reject in.Newest on sight, or
// else the change that it would make, which is nil with no table in force. What
// the servers hold can still fail the edit later.
func Preview(in *Input) (*diff.Change, error) {
	if err := objection(in); err != nil || in.InForce.Table == nil {
		return nil, err
	}
	return diff.Propose(in.InForce.Table, in.Newest.Table, in.newDraft(feature.Low).Homes)
}

// objection says why the newest document must not be put in force. Only a
// member that the table in force serves has a veto, so a misconfigured newcomer
// blocks nothing. The first table need only suit one member.
func objection(in *Input) error {
	if in.Newest.Err != nil {
		return in.Newest.Err
	}
	if err := forbiddenSecret(in); err != nil {
		return err
	}
	var unsuited error
	for i := range in.Members {
		member := &in.Members[i]
		err := plan.CheckNeeds(member.Needs, in.Newest.Table)
		if err != nil {
			err = fmt.Errorf("proxy %s: %w", member.ID, err)
		}
		switch {
		case in.InForce.Table == nil && err == nil:
			return nil
		case in.InForce.Table == nil:
			unsuited = err
		case err != nil && plan.CheckNeeds(member.Needs, in.InForce.Table) == nil:
			return err
		}
	}
	return unsuited
}

// forbiddenSecret says which file or variable of the newest document a member would
// refuse to read. That only spares the fleet a table that cannot work: each proxy
// guards its own secrets. What is in force already is no ground for a veto, so a
// misconfigured newcomer blocks nothing.
func forbiddenSecret(in *Input) error {
	inForce := map[credentials.Reference]bool{}
	if in.InForce.Table != nil {
		_ = in.InForce.Table.CheckSecrets(func(r credentials.Reference) error { inForce[r] = true; return nil })
	}
	return in.Newest.Table.CheckSecrets(func(r credentials.Reference) error {
		if inForce[r] {
			return nil
		}
		for i := range in.Members {
			if member := &in.Members[i]; member.Secrets != nil {
				if err := member.Secrets.Lists(r); err != nil {
					return fmt.Errorf("on proxy %s, %w", member.ID, err)
				}
			}
		}
		if in.Vet != nil {
			return in.Vet(r)
		}
		return nil
	})
}
