package plan

import "math"

// A Report is one proxy's recent load on one pool.
type Report struct {
	Pool  string `json:"pool"`
	Total Load   `json:"total"`
	// Keys are those that might be hot if other proxies see them too.
	Keys []KeyLoad `json:"keys,omitempty"`
}

// A KeyLoad is the load of one key.
type KeyLoad struct {
	Key []byte `json:"key"`
	Load
}

// A Load is what clients ask for in a second.
type Load struct {
	Reads  float64 `json:"reads,omitempty"`
	Writes float64 `json:"writes,omitempty"`
	Bytes  float64 `json:"bytes,omitempty"` // of the replies to reads
}

// Requests counts reads and writes alike.
func (l Load) Requests() float64 { return l.Reads + l.Writes }

// Plus returns the sum of two loads.
func (l Load) Plus(m Load) Load {
	return Load{l.Reads + m.Reads, l.Writes + m.Writes, l.Bytes + m.Bytes}
}

// Times returns the load scaled by a factor.
func (l Load) Times(factor float64) Load {
	return Load{l.Reads * factor, l.Writes * factor, l.Bytes * factor}
}

// Rounded returns the load in whole numbers, which are short and add up exactly.
func (l Load) Rounded() Load {
	return Load{math.Round(l.Reads), math.Round(l.Writes), math.Round(l.Bytes)}
}
