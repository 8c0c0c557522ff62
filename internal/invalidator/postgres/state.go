package postgres

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

const stateFormat = 1

// state is kept as JSON in the comment on the publication.
type state struct {
	Format  int                 `json:"cacheproxy"`
	Started bool                `json:"started"` // a slot has been made
	Tables  map[string]followed `json:"tables"`
	Gaps    change.Gaps         `json:"gaps"`
}

// followed is what a table's name last stood for. The log does not tell of a DROP, a
// RENAME or a DETACH, so they are found by comparing.
type followed struct {
	OID    string   `json:"oid"`
	Leaves []string `json:"leaves"`
}

func (s *session) Gaps(ctx context.Context, edit func(change.Gaps)) (change.Gaps, error) {
	if edit == nil {
		s.control.mu.Lock()
		defer s.control.mu.Unlock()
		current, _, err := s.readState(ctx)
		return current.Gaps, err
	}
	current, err := s.editState(ctx, func(st *state) error { edit(st.Gaps); return nil })
	return current.Gaps, err
}

// readState needs the control connection's mutex.
func (s *session) readState(ctx context.Context) (current state, text string, err error) {
	current = state{Format: stateFormat, Tables: map[string]followed{}, Gaps: change.Gaps{}}
	rows, err := s.control.queryLocked(ctx, "SELECT obj_description(oid, 'pg_publication') FROM pg_publication WHERE pubname = $1", s.Name)
	if err != nil || len(rows) == 0 || rows[0][0] == "" {
		return current, "", err
	}
	text = rows[0][0]
	if json.Unmarshal([]byte(text), &current) != nil || current.Format != stateFormat || current.Tables == nil || current.Gaps == nil {
		err = change.Problems{fmt.Sprintf("the comment on the publication %s is not one that this release wrote; upgrade, or set another name in the config", s.Name)}
	}
	return current, text, err
}

// editState runs edit in a transaction, to which that may add with queryLocked.
func (s *session) editState(ctx context.Context, edit func(*state) error) (current state, err error) {
	c := s.control
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, err := c.queryLocked(ctx, "BEGIN"); err != nil {
		return current, err
	}
	defer func() {
		if err == nil {
			_, err = c.queryLocked(ctx, "COMMIT")
		}
		if err != nil {
			_, _ = c.queryLocked(context.WithoutCancel(ctx), "ROLLBACK") // fails only with the connection
		}
	}()
	if _, err := c.queryLocked(ctx, "SELECT pg_advisory_xact_lock(hashtext($1), 2)", applicationName+" "+s.Name); err != nil {
		return current, err
	}
	current, before, err := s.readState(ctx)
	if err == nil {
		err = edit(&current)
	}
	if err != nil {
		return current, err
	}
	after, err := json.Marshal(current)
	if err == nil && string(after) != before {
		_, err = c.queryLocked(ctx, "COMMENT ON PUBLICATION "+quote(s.Name)+" IS "+literal(string(after)))
	}
	return current, err
}
