package plan

import (
	"bytes"
	"errors"

	"github.com/cespare/xxhash/v2"
)

const (
	// deltaBlock is the shortest run that is worth naming in place of its bytes.
	deltaBlock = 32
	// maxPatched bounds what a damaged Delta can make. No stored plan is as large.
	maxPatched = 2 << 20
)

// A Delta makes a stored plan from the one before. It works on bytes, so it
// covers every field, even those of a later release. The zero Delta fits no plan.
type Delta struct {
	Pieces []Piece `json:"pieces,omitempty"`
	// Digest is that of the result.
	Digest uint64 `json:"digest,omitempty"`
}

// A Piece is some new bytes, followed by a run of the old ones.
type Piece struct {
	New    []byte `json:"new,omitempty"`
	From   int    `json:"from,omitempty"`
	Length int    `json:"length,omitempty"`
}

// A Census is the leader's count of the fleet, which spares each member its own.
type Census struct {
	Members int `json:"members"`
}

// NewDelta finds the runs of after that before has too, wherever they have moved.
func NewDelta(before, after []byte) *Delta {
	blocks := make(map[[deltaBlock]byte]int, len(before)/deltaBlock)
	for at := len(before) - deltaBlock; at >= 0; at -= deltaBlock {
		blocks[[deltaBlock]byte(before[at:])] = at
	}
	d := &Delta{Digest: xxhash.Sum64(after)}
	done, lastEnd := 0, 0
	for at := 0; at+deltaBlock <= len(after); {
		// Many blocks are alike, so going on where the last run ended comes first.
		from := lastEnd + at - done
		if from > len(before) || !bytes.HasPrefix(before[from:], after[at:at+deltaBlock]) {
			var found bool
			if from, found = blocks[[deltaBlock]byte(after[at:])]; !found {
				at++
				continue
			}
		}
		for at > done && from > 0 && before[from-1] == after[at-1] {
			at, from = at-1, from-1
		}
		length := 0
		for from+length < len(before) && at+length < len(after) && before[from+length] == after[at+length] {
			length++
		}
		d.Pieces = append(d.Pieces, Piece{after[done:at], from, length})
		at += length
		done, lastEnd = at, from+length
	}
	if done < len(after) {
		d.Pieces = append(d.Pieces, Piece{New: after[done:]})
	}
	return d
}

var errOtherBase = errors.New("the change is to another plan")

// Apply returns the plan that follows before, or an error if d was made from another.
func (d *Delta) Apply(before []byte) ([]byte, error) {
	after := make([]byte, 0, len(before)+len(before)/8)
	for _, p := range d.Pieces {
		if p.From < 0 || p.Length < 0 || p.Length > len(before)-p.From || len(after) > maxPatched {
			return nil, errOtherBase
		}
		after = append(append(after, p.New...), before[p.From:p.From+p.Length]...)
	}
	if xxhash.Sum64(after) != d.Digest {
		return nil, errOtherBase
	}
	return after, nil
}
