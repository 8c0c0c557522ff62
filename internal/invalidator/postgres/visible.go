package postgres

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/jackc/pglogrepl"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
)

// AwaitVisible is needed because a commit is in the log before other sessions see it,
// by as long as a synchronous standby takes to answer. A reader that missed in between
// would put the old row back.
func (s *session) AwaitVisible(ctx context.Context, marks []Mark) error {
	if err := awaitSnapshot(ctx, s.witness, marks); err != nil {
		return err
	}
	last := marks[len(marks)-1].lsn
	for i, replica := range s.replicas {
		err := change.Poll(ctx, func() (bool, error) {
			text, err := replica.value(ctx, "SELECT pg_last_wal_replay_lsn() WHERE pg_is_in_recovery()")
			if err != nil {
				return false, err
			} else if text == "" {
				return false, change.Problems{"it is not a standby; take it out of the config"}
			}
			replayed, err := pglogrepl.ParseLSN(text)
			return replayed > last, err
		})
		if err != nil {
			return fmt.Errorf("replicas[%d]: %w", i, err)
		}
	}
	return nil
}

func (s *session) dialReplicas(ctx context.Context) error {
	for i, url := range s.Replicas {
		replica, err := dial(ctx, url, nil)
		if err != nil {
			return fmt.Errorf("replicas[%d]: %w", i, err)
		}
		s.replicas = append(s.replicas, replica)
	}
	return nil
}

func awaitSnapshot(ctx context.Context, c *conn, marks []Mark) error {
	return change.Poll(ctx, func() (bool, error) {
		text, err := c.value(ctx, "SELECT pg_current_snapshot()")
		if err != nil {
			return false, err
		}
		now, err := parseSnapshot(text)
		return !slices.ContainsFunc(marks, func(m Mark) bool { return m.xid != 0 && !now.sees(m.xid) }), err
	})
}

// A snapshot has transaction ids cut to the 32 bits that the log gives.
type snapshot struct {
	next    uint32 // this and later ones have not ended
	running []uint32
}

// parseSnapshot reads xmin:xmax:running,running.
func parseSnapshot(text string) (snapshot, error) {
	var ids []uint32
	for _, word := range strings.FieldsFunc(text, func(r rune) bool { return r == ':' || r == ',' }) {
		id, err := strconv.ParseUint(word, 10, 64)
		if err != nil {
			ids = nil
			break
		}
		ids = append(ids, uint32(id))
	}
	if len(ids) < 2 {
		return snapshot{}, fmt.Errorf("%.80q is not a snapshot", text)
	}
	return snapshot{next: ids[1], running: ids[2:]}, nil
}

func (s snapshot) sees(xid uint32) bool {
	return int32(xid-s.next) < 0 && !slices.Contains(s.running, xid)
}
