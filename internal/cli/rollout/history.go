package rollout

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A History lists routing documents, newest first.
type History []Entry

// An Entry is one document of a History.
type Entry struct {
	Revision int64     `json:"revision"`
	Recorded time.Time `json:"recorded"`
	InForce  bool      `json:"in_force"`
	// Added and Removed count the lines that differ from the entry before.
	Added   int    `json:"lines_added"`
	Removed int    `json:"lines_removed"`
	Text    string `json:"text"`
}

// ReadHistory returns the history of a surveyed fleet.
func ReadHistory(ctx context.Context, operator *etcd.Operator, survey fleet.Survey) (History, error) {
	versions, err := operator.Versions(ctx)
	if err != nil {
		return nil, err
	}
	var inForce plan.Document
	if p := survey.Plan; p != nil && p.Routing.Exists() {
		inForce = p.Routing
		if !slices.ContainsFunc(versions, func(v plan.Version) bool { return v.Document == inForce }) {
			// The leader records a document just after it puts it in force.
			at := 0
			for at < len(versions) && versions[at].Revision > inForce.Revision {
				at++
			}
			versions = slices.Insert(versions, at, plan.Version{Document: inForce, Recorded: p.Published})
		}
	}
	history := make(History, len(versions))
	for i, version := range versions {
		history[i] = Entry{Revision: version.Revision, Recorded: version.Recorded, InForce: version.Document == inForce, Text: version.Text}
		before := ""
		if i+1 < len(versions) {
			before = versions[i+1].Text
		}
		_, hunks, _ := strings.Cut(textDiff("", before, "", version.Text), "@@")
		history[i].Added, history[i].Removed = strings.Count(hunks, "\n+"), strings.Count(hunks, "\n-")
	}
	return history, nil
}

// At returns the entry with a revision.
func (h History) At(revision int64) (Entry, error) {
	if i := slices.IndexFunc(h, func(e Entry) bool { return e.Revision == revision }); i >= 0 {
		return h[i], nil
	}
	return Entry{}, fmt.Errorf("revision %d is not in the history, which keeps the last %d documents", revision, etcd.MaxVersions)
}

// Undo returns the entry that takes the last edit back: after a rejection the one
// in force, and otherwise the newest that differs from the stored document
// by more than what discovery found.
func (h History) Undo(survey fleet.Survey) (Entry, error) {
	stored := survey.Document
	if i := slices.IndexFunc(h, func(e Entry) bool { return e.InForce }); i >= 0 && rejection(survey, stored) != nil {
		return h[i], nil
	}
	if i := slices.IndexFunc(h, func(e Entry) bool { return routing.Written(e.Text) != routing.Written(stored.Text) }); i >= 0 {
		return h[i], nil
	}
	return Entry{}, errors.New("the history has no earlier document to go back to")
}

// Draft returns the entry for storing again.
func (e Entry) Draft() Draft { return Draft{Name: fmt.Sprint("revision ", e.Revision), Text: e.Text} }

func (e Entry) String() string { return e.Text }

func (h History) String() string {
	if len(h) == 0 {
		return "The history is empty.\n"
	}
	rows := [][]string{{"REVISION", "RECORDED", "LINES", "STATE"}}
	for _, e := range h {
		state := ""
		if e.InForce {
			state = "in force"
		}
		rows = append(rows, []string{fmt.Sprint(e.Revision), e.Recorded.Format(time.RFC3339), fmt.Sprintf("+%d -%d", e.Added, e.Removed), state})
	}
	return terminal.Table(rows)
}
