package plan

import "time"

// A Version is one entry in the history of the routing document.
type Version struct {
	Document
	Recorded time.Time `json:"recorded"`
}
