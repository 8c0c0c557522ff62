// Package plan defines what the proxies of a fleet tell each other: the Plan
// that the leader publishes, the Member record that each proxy keeps, and the
// View, a plan compiled for the data path. It does no I/O.
package plan

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Generation names one published plan. The number alone cannot: a store
// restored from a backup hands out the same numbers again.
type Generation struct {
	Number int64  `json:"number"`
	Nonce  string `json:"nonce"`
}

// A Plan is everything a proxy routes by. It is immutable once published.
type Plan struct {
	Generation Generation `json:"generation"`
	Published  time.Time  `json:"published"`
	// Extends is set if the plan differs from that one only in what it asks of a
	// reshard's sweep. Whoever has drained that one has then drained this too.
	Extends Generation `json:"extends,omitzero"`
	// MinLevel is the earliest level of release that can read the plan. Level, which is
	// never above it, is the latest whose features the fleet may use.
	MinLevel int `json:"min_level,omitempty"`
	Level    int `json:"level,omitempty"`

	// Routing is the last good document. The plan carries its text so that a
	// proxy can start while the operator's key is broken or missing.
	Routing Document `json:"routing"`
	// Rejection is set while the newest document is not the one in force.
	Rejection *Rejection `json:"rejection,omitempty"`

	// Fleet names the stamps: the etcd prefix, or nothing for routing files.
	Fleet string `json:"fleet,omitempty"`
	// Token is random. It tells this fleet's stamps from those of another of the same name.
	Token string `json:"token,omitempty"`
	// Claim is that of a proxy that has drained the plan. Its epoch rises with each
	// change to the Summary, and to stop a proxy that has vanished.
	Claim
	// Identities holds for Routing and for a reshard's other document.
	Identities routing.Identities `json:"identities,omitempty"`
	// Homes are the pools that a listener has led to. They hold clients' keys, whether or not one does now.
	// Each database is one, and stays after an edit has dropped it.
	Homes []string `json:"homes,omitempty"`
	// Leftovers are the servers that may hold this fleet's old values of keys that
	// they do not own. Only there are such keys deleted unasked.
	Leftovers []routing.ServerID `json:"leftovers,omitempty"`

	HotKeys   []HotKey  `json:"hot_keys,omitempty"`
	Outages   []Outage  `json:"outages,omitempty"`
	Reshard   *Reshard  `json:"reshard,omitempty"`
	Stability Stability `json:"calm,omitzero"`
	Receipt   Receipt   `json:"receipt,omitzero"`

	Replication Replication `json:"replication,omitzero"`
	Renaming    *Renaming   `json:"renaming,omitempty"`
	Counters    Counters    `json:"counters,omitzero"`

	Clusters []Cluster `json:"clusters,omitempty"`
}

// Without returns a list that lacks some items. It leaves the old one as it is,
// since a published plan may share that.
func Without[T comparable](list []T, items ...T) []T {
	return slices.DeleteFunc(slices.Clone(list), func(item T) bool { return slices.Contains(items, item) })
}

// An Order is an operator's request to the leader. The fleet holds one at a
// time, and the plan says what came of it.
type Order struct {
	ID     string    `json:"id"`
	Kind   OrderKind `json:"kind"`
	Pool   string    `json:"pool,omitempty"`
	Server string    `json:"server,omitempty"`
	// Answer is the Held of a DiscoveryReport.
	Answer string `json:"answer,omitempty"`
}

// OrderKind says what an Order asks for.
type OrderKind string

const (
	// OrderRelease readmits a held server with its data as it is.
	OrderRelease OrderKind = "release"
	// OrderFlush empties a held server and readmits it.
	OrderFlush OrderKind = "flush"
	// OrderAbandon gives up the reshard under way.
	OrderAbandon OrderKind = "abandon"
	// OrderAccept takes up an answer from DNS that drops over half of a pool.
	OrderAccept OrderKind = "accept"
)

// A Receipt is the leader's answer to the newest order.
type Receipt struct {
	ID      string `json:"id"`
	Refusal string `json:"refusal,omitempty"` // empty if the order was taken up
}

// A Document is one version of the routing document. The zero Document stands
// for none.
type Document struct {
	// Revision is etcd's mod revision, or counts the versions of a file.
	Revision int64  `json:"revision"`
	Text     string `json:"text"`
}

// Exists reports whether there is a document, even an empty one.
func (d Document) Exists() bool { return d.Revision != 0 }

// A Rejection says why a document was not put in force.
type Rejection struct {
	Source Source `json:"source"`
	Cause  string `json:"cause"`
}

// A Source identifies a Document without its text. It includes a digest
// because revisions repeat after a restore.
type Source struct {
	Revision int64  `json:"revision"`
	Digest   string `json:"digest"`
}

// Source returns the document's identity.
func (d Document) Source() Source {
	sum := sha256.Sum256([]byte(d.Text))
	return Source{Revision: d.Revision, Digest: hex.EncodeToString(sum[:16])}
}

// Handled reports whether the plan has put d in force or rejected it.
func (p *Plan) Handled(d Document) bool {
	if p.Rejection != nil {
		return p.Rejection.Source == d.Source()
	}
	return p.Routing == d
}

// A Version is one entry in the history of the routing document.
type Version struct {
	Document
	Recorded time.Time `json:"recorded"`
}
