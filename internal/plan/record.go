package plan

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
)

// Format is the version of the stored records. A plan's is higher by its MinLevel,
// which is how a proxy of an earlier level knows to stand down.
const Format = 1

// MaxDocumentsSize bounds a stored plan that has only its documents.
const MaxDocumentsSize = 1280 << 10

// ErrNewerFormat marks a record written by a later release.
var ErrNewerFormat = errors.New("written by a newer cacheproxy: upgrade this one")

// A Record is a value that the fleet stores.
type Record interface {
	Plan | Member | Order | Version | RosterEntry | Summary | Resolved | Delta | Census
}

type envelope[R Record] struct {
	Format int `json:"format"`
	Record *R  `json:"record"`
}

// formats returns that of a record, which may be nil, and the newest of its kind.
func formats[R Record](record *R) (own, newest int) {
	switch p, isPlan := any(record).(*Plan); {
	case !isPlan:
		return Format, Format
	case p == nil:
		return Format, Format + Level
	default:
		return Format + p.MinLevel, Format + Level
	}
}

// Encode returns the stored form of a record.
func Encode[R Record](record *R) string {
	format, _ := formats(record)
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(envelope[R]{format, record}); err != nil {
		panic(err) // records hold nothing that JSON cannot express
	}
	return out.String()
}

// Decode reads what Encode wrote.
func Decode[R Record](stored []byte) (*R, error) {
	var e envelope[R]
	// A newer format may not fit R, but Unmarshal still fills in its number.
	err := json.Unmarshal(stored, &e)
	switch _, newest := formats(e.Record); {
	case e.Format > newest:
		return nil, fmt.Errorf("record has format %d, not %d: %w", e.Format, newest, ErrNewerFormat)
	case err != nil:
		return nil, fmt.Errorf("not a cacheproxy record: %w", err)
	case e.Format < 1 || e.Record == nil:
		return nil, errors.New(`not a cacheproxy record: it lacks "format" or "record"`)
	}
	return e.Record, nil
}

// ErrMovingOnAccess marks a plan in PhaseMoving.
var ErrMovingOnAccess = errors.New("the previous release has begun to move Redis keys on access, and only it can finish: " +
	"keep one of its proxies running, or start one, until the reshard is over")
