package plan

import (
	"bytes"
	"encoding/json"
	"errors"
)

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
