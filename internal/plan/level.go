package plan

import (
	"slices"
	"strings"
)

// Level counts the releases that added to what a member must honour. The first had
// none. Level 1 brought the stamps, moves that copy first, outages that cover all of a
// server's names, tombstones, and the routing keys that Table.Additions lists.
const Level = 1

// Upgraded reports whether the fleet may use all that this release has. If so, no
// proxy of an earlier level serves, and none can begin to.
func (p *Plan) Upgraded() bool { return p.Level >= Level }

// Outdated reports whether the proxy runs a release of an earlier level.
func (m Member) Outdated() bool { return m.Level < Level }

// ServesOutdated reports whether such a proxy has taken a plan. It goes on by that even
// if it cannot read the next, as when it comes back to a fleet that took it for gone.
func (m Member) ServesOutdated() bool { return m.Outdated() && m.Drained != Generation{} }

// AnyOutdated reports whether any of the members is outdated.
func AnyOutdated(members []Member) bool { return slices.ContainsFunc(members, Member.Outdated) }

// Awaits reports whether the plan's barrier waits for a member. One that was kept out
// serves as soon as it can read a plan, before it has taken back its fault.
func (p *Plan) Awaits(m *Member) bool {
	return m.Fault == "" || m.Outdated() && m.Level >= p.MinLevel && strings.Contains(m.Fault, ErrNewerFormat.Error())
}
