package admin

import (
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/namespace"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

// describeNamespaceWait says what an edit of namespaces waits for, if the newest document is one.
func describeNamespaceWait(survey fleet.Survey) string {
	p := survey.Plan
	switch {
	case p.Renaming != nil && !p.Renaming.Holding:
		return p.Renaming.Awaits(survey.Members)
	case len(p.Outages)+len(p.Replication.Absences)+len(p.Replication.Unsynced) == 0: // tables are dear to build
		return ""
	}
	inForce := leader.Parse(p.Routing)
	from, to := inForce.Table.Identify(p.Identities), leader.Parse(survey.Document, inForce).Table.Identify(p.Identities)
	if from == nil || to == nil {
		return ""
	}
	return namespace.Obstacle(p, from, diff.Renamings(from, to))
}
