package plan

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// Format is the version of the stored records. Raise it when a proxy that
// ignored a new field would route wrongly.
const Format = 1

// MaxDocumentsSize bounds a stored plan that has only its documents.
const MaxDocumentsSize = 1280 << 10

// ErrNewerFormat marks a record written by a later release.
var ErrNewerFormat = errors.New("written by a newer cacheproxy: upgrade this one")

// A Record is a value that the fleet stores.
type Record interface {
	Plan | Member | Order | Version | RosterEntry | Summary | Resolved
}

type envelope[R Record] struct {
	Format int `json:"format"`
	Record *R  `json:"record"`
}

// Encode returns the stored form of a record.
func Encode[R Record](record *R) string {
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(envelope[R]{Format, record}); err != nil {
		panic(err) // records hold nothing that JSON cannot express
	}
	return out.String()
}

// Decode reads what Encode wrote.
func Decode[R Record](stored []byte) (*R, error) {
	var e envelope[R]
	// A newer format may not fit R, but Unmarshal still fills in its number.
	err := json.Unmarshal(stored, &e)
	switch {
	case e.Format > Format:
		return nil, fmt.Errorf("record has format %d, not %d: %w", e.Format, Format, ErrNewerFormat)
	case err != nil:
		return nil, fmt.Errorf("not a cacheproxy record: %w", err)
	case e.Format < 1 || e.Record == nil:
		return nil, errors.New(`not a cacheproxy record: it lacks "format" or "record"`)
	}
	return e.Record, nil
}

// A proxy of level 0 ignores fields that it does not know, and would route wrongly
// in a later level's reshard. It does stand down from a plan whose documents it
// cannot parse. So it finds upgradeNotice where it looks for the other document.
const upgradeNotice = "keys_are_being_moved_by_a_newer_cacheproxy_so_upgrade_this_one: true\n"

// ErrMovingOnAccess marks a plan in PhaseMoving.
var ErrMovingOnAccess = errors.New("the previous release has begun to move Redis keys on access, and only it can finish: " +
	"keep one of its proxies running, or start one, until the reshard is over")

type reshardFields Reshard

type storedReshard struct {
	reshardFields
	OtherText string `json:"other_text,omitempty"`
}

// MarshalJSON implements json.Marshaler.
func (r *Reshard) MarshalJSON() ([]byte, error) {
	stored := storedReshard{reshardFields: reshardFields(*r)}
	if r.Level > 0 {
		stored.OtherText, stored.Other.Text = r.Other.Text, upgradeNotice
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(stored)
	return out.Bytes(), err
}

// UnmarshalJSON implements json.Unmarshaler.
func (r *Reshard) UnmarshalJSON(text []byte) error {
	var stored storedReshard
	err := json.Unmarshal(text, &stored)
	if *r = Reshard(stored.reshardFields); r.Level > 0 {
		r.Other.Text = stored.OtherText
	}
	return err
}
