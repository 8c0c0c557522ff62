package plan

import (
	"bytes"
	"math"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A HotKey is a key that draws much of its pool's load.
type HotKey struct {
	Pool string `json:"pool"` // the one that holds it, after prefixes
	Key  []byte `json:"key"`
	// WriteHot marks a key that is written too often for any cache to help.
	WriteHot bool `json:"write_hot,omitempty"`
	// Mild marks a key that strains no server, and has copies only so that its
	// reads can even out the rest. That is no reason to risk a stale read of it.
	Mild bool `json:"mild,omitempty"`
	// Copies is empty for a key that is only reported.
	Copies []Copy `json:"copies,omitempty"`
	// Pinned marks a key that is listed whatever its load.
	Pinned bool `json:"pinned,omitempty"`
	// Load is the fleet's when the hot keys last changed.
	Load Load `json:"load,omitzero"`
}

// SameTreatment reports whether k and other differ in nothing but their load.
func (k HotKey) SameTreatment(other HotKey) bool {
	return k.Pool == other.Pool && bytes.Equal(k.Key, other.Key) && k.WriteHot == other.WriteHot &&
		k.Mild == other.Mild && k.Pinned == other.Pinned && slices.Equal(k.Copies, other.Copies)
}

// ActiveServers names the servers whose copies are read.
func (k HotKey) ActiveServers() []string {
	servers := []string{}
	for _, c := range k.Copies {
		if c.State == CopyActive {
			servers = append(servers, c.Server)
		}
	}
	return servers
}

// Changing reports whether a copy is on its way in or out.
func (k HotKey) Changing() bool {
	return slices.ContainsFunc(k.Copies, func(c Copy) bool { return c.State != CopyActive })
}

// Retiring reports whether a copy is on its way out.
func (k HotKey) Retiring() bool {
	return slices.ContainsFunc(k.Copies, func(c Copy) bool { return c.State == CopyRetiring })
}

// A Copy is one more place to read a hot key from. Each has its own life, so a
// key gains and loses copies while the others stay in use.
type Copy struct {
	Server string `json:"server"`
	// Tag is set in a Redis Cluster. It goes in the name as a hash tag, so the copy
	// follows its slot, and Server only says where that last was.
	Tag string `json:"tag,omitempty"`
	// Promotion is unique to this copy's life and is part of its name, so a key
	// that is hot a second time never meets an earlier copy.
	Promotion string    `json:"promotion"`
	State     CopyState `json:"state"`
}

// A CopyState is a step in a copy's life. Writes clear the copy in all of them.
// A barrier follows each, so no proxy reads a copy that another does not clear.
type CopyState string

const (
	// CopyAnnounced is not read yet.
	CopyAnnounced CopyState = "announced"
	// CopyActive is read and filled.
	CopyActive CopyState = "active"
	// CopyRetiring is no longer read. It leaves the plan once every proxy knows that.
	CopyRetiring CopyState = "retiring"
)

// A CopyReport is what one proxy knows of copies that cannot be cleared.
type CopyReport struct {
	// Stuck has the promotions of such copies. Writes wait for them to leave the plan.
	Stuck []string `json:"stuck,omitempty"`
	// Unreachable has their servers, until those answer again.
	Unreachable []routing.ServerID `json:"unreachable,omitempty"`
	// Applied is a plan by which all the proxy's new requests go. It is reported
	// only if a copy is retiring and the plan is slow to drain.
	Applied Generation `json:"applied,omitzero"`
}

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
