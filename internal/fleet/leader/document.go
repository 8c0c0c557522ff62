package leader

import (
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const maxCauseSize = 4 << 10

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
	case size > maxDocumentsSize:
		parsed.Err = fmt.Errorf("the document takes %d bytes in a plan; the limit is %d", size, maxDocumentsSize)
	default:
		parsed.Table, parsed.Err = routing.Parse([]byte(document.Text))
	}
	return parsed
}

// adoptDocument puts the newest document in force, or rejects it.
func adoptDocument(in *Input, next *plan.Plan) bool {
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
		reject(next, in.Newest.Document, err.Error())
		return true
	}
	if !next.Routing.Exists() {
		if !in.identified() {
			return false
		}
		next.Routing, next.Rejection = in.Newest.Document, nil
		return true
	}
	// The rejection was of an earlier document.
	cleared := next.Rejection != nil
	next.Rejection = nil
	if next.Reshard != nil || !in.barrierPassed() || !in.identified() {
		return cleared
	}
	return changeTable(in, next) || cleared
}

// changeTable adopts the newest document if no key has to move first, and else
// begins a reshard.
func changeTable(in *Input, next *plan.Plan) bool {
	if in.InForce.Table != nil {
		r := &plan.Reshard{From: next.Routing.Revision, To: in.Newest.Revision, Other: in.Newest.Document, Homes: in.homes()}
		change, err := r.Propose(in.InForce.Table, in.Newest.Table)
		switch {
		case err != nil:
			reject(next, in.Newest.Document, err.Error())
			return true
		case change.Moves() && in.Findings != nil && in.Findings.Peer != "":
			reject(next, in.Newest.Document, "the edit would move keys, but "+SharedServers(in.Findings.Peer)+
				"; use etcd, stop the others first, or set reshard: swap to let the keys start cold")
			return true
		case change.Moves() && in.Findings != nil && in.Findings.Unsure:
			return false
		case awaitsReadmission(next.OutagesByName(), change), change.Moves() && plan.Outdated(in.Members) != nil:
			return false
		case in.thrift >= noNewDocument:
			reject(next, in.Newest.Document, "the plan has no room for it beside the hot keys and the servers that are out; "+
				"shorten it, or apply it again once they are back")
			return true
		case change.Moves():
			beginReshard(in, next, r, change)
			return true
		case vacateCopies(in, next, in.Newest.Table):
			return true
		}
	}
	next.Routing = in.Newest.Document
	return true
}

func reject(next *plan.Plan, document plan.Document, cause string) {
	cause = strings.ToValidUTF8(cause[:min(len(cause), maxCauseSize)], "?")
	next.Rejection = &plan.Rejection{Source: document.Source(), Cause: cause}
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
