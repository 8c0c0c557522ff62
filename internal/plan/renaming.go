package plan

import "github.com/cacheproxy/cacheproxy/internal/routing/diff"

// A Renaming readies the fleet for an edit that adds or removes namespaces. First one
// proxy deletes the keys that the edit would revive. Then all hold the requests that
// match the patterns, so that no two proxies serve one key under different names.
type Renaming struct {
	// To is the document that waits.
	To       Source          `json:"to"`
	Patterns []diff.Renaming `json:"patterns"`
	// Sweep is unique to one assignment, and Sweeper is the member that has it.
	Sweep   string `json:"sweep"`
	Sweeper string `json:"sweeper"`
	Holding bool   `json:"holding,omitempty"`
}

// A RenamingReport shows that a proxy knows of a Renaming.
type RenamingReport struct {
	Sweep string `json:"sweep"`
	// Done and Trouble are the sweeper's.
	Done    bool   `json:"done,omitempty"`
	Trouble string `json:"trouble,omitempty"`
}

// Holds reports whether requests for a pool's keys may be held. r may be nil.
func (r *Renaming) Holds(pool string) bool {
	if r == nil || !r.Holding {
		return false
	}
	for _, changed := range r.Patterns {
		if changed.Pool == pool {
			return true
		}
	}
	return false
}

// Awaits says what keeps the hold from beginning, or is empty.
func (r *Renaming) Awaits(members []Member) string {
	why := "a proxy is to delete the old keys of the namespaces that change"
	for i := range members {
		switch m := &members[i]; {
		case m.Fault != "":
		case m.Renaming.Sweep != r.Sweep:
			return "proxy " + m.ID + " has yet to take up the change of namespaces"
		case m.ID != r.Sweeper:
		case m.Renaming.Done:
			why = ""
		case m.Renaming.Trouble != "":
			why = "the old keys of the namespaces that change cannot be deleted: " + m.Renaming.Trouble
		default:
			why = "proxy " + m.ID + " is deleting the old keys of the namespaces that change"
		}
	}
	return why
}
