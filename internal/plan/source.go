package plan

import (
	"crypto/sha256"
	"encoding/hex"
)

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
