package plan

import (
	"crypto/sha256"
	"encoding/hex"
	"time"
)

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
