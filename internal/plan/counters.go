package plan

import "github.com/cacheproxy/cacheproxy/internal/routing/diff"

// Counters says how far each prefix of split_counters is in use. One that is in no list
// may have split counters, but no proxy splits another.
type Counters struct {
	// Splitting has those that every proxy knows of, so that any may split a counter.
	Splitting []diff.CounterPrefix `json:"splitting,omitempty"`
	// Folding has those that a waiting edit ends. A sweep makes their counters whole,
	// and they are then Folded.
	Folding []diff.CounterPrefix `json:"folding,omitempty"`
	Folded  []diff.CounterPrefix `json:"folded,omitempty"`
	// Sweep is unique to one assignment, and Sweeper is the member that has it.
	Sweep   string `json:"sweep,omitempty"`
	Sweeper string `json:"sweeper,omitempty"`
}

// A FoldReport is the sweeper's.
type FoldReport struct {
	Sweep   string `json:"sweep"`
	Done    bool   `json:"done,omitempty"`
	Trouble string `json:"trouble,omitempty"`
}

// Awaits says what an edit that ends some prefixes waits for, or is empty.
func (c *Counters) Awaits(members []Member) string {
	if len(c.Folding) == 0 {
		return ""
	}
	for i := range members {
		if m := &members[i]; m.ID == c.Sweeper && m.Folding.Sweep == c.Sweep && m.Folding.Trouble != "" {
			return "split counters cannot be made whole: " + m.Folding.Trouble
		}
	}
	return "split counters are being made whole"
}
