// Package change is what the invalidator and its databases share: the templates that
// turn rows into keys, the queue that carries those, and the contract of a Session.
package change

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
)

// Label is the prefix of the messages, and the first word of the comments, in which
// an application names keys.
const Label = "cacheproxy"

// Timeout bounds a connection attempt or a query.
const Timeout = 20 * time.Second

// A Session is one instance's connection to a database. M marks a transaction in its log.
//
// After Start, Read runs on one goroutine, AwaitVisible and Confirm on a second, and
// the rest on any.
type Session[M any] interface {
	// Check looks at the settings and the tables, and changes nothing.
	Check(ctx context.Context) (Findings, error)
	// Lock reports whether this instance is the one to follow the log, until Close.
	Lock(ctx context.Context) (bool, error)
	// Start creates what is missing. If the saved position is gone, it records a gap
	// for every table before it takes a new one.
	Start(ctx context.Context) error
	// Review is Check for an instance that has started. It also records the gaps that
	// only the catalog shows.
	Review(ctx context.Context) (Findings, error)
	// Read fills the queue until it fails or ctx ends, and calls streaming once the
	// database has begun to send.
	Read(ctx context.Context, queue *Queue[M], streaming func()) error
	// AwaitVisible returns once a new query would see these transactions.
	AwaitVisible(ctx context.Context, marks []M) error
	// Confirm says that the keys of these transactions, and all before, are deleted.
	Confirm(marks []M) error
	// Save stores the confirmed position, and returns how much log lies past it.
	Save(ctx context.Context) (retained int64, err error)
	// Gaps returns the recorded gaps, after an atomic edit unless that is nil.
	Gaps(ctx context.Context, edit func(Gaps)) (Gaps, error)
	Close()
}

// ErrLost says that the log cannot be read on from the saved position. The next
// session takes a new one.
var ErrLost = errors.New("the position in the log is lost")

// Problems is an error that lasts until somebody changes the database or the config.
// Each line says what to change.
type Problems []string

func (p Problems) Error() string {
	if len(p) == 1 {
		return p[0]
	}
	return fmt.Sprintf("%d things to change:\n  - %s", len(p), strings.Join(p, "\n  - "))
}

// Addf adds a line.
func (p *Problems) Addf(format string, args ...any) { *p = append(*p, fmt.Sprintf(format, args...)) }

// Findings are the outcome of a check.
type Findings struct {
	Blocking Problems // the log cannot be followed, or not without harm
	Partial  Problems // it can, but some changes would give no keys
	Advice   Problems
}

// A Gap is a change whose keys are not known, such as a TRUNCATE.
type Gap struct {
	Cause string    `json:"cause"`
	At    time.Time `json:"at"`
}

// Gaps has the latest gap of each table, by its name.
type Gaps map[string]Gap

// NamedKeys stands in Gaps for the keys that an application names itself.
const NamedKeys = "(named keys)"

// Add notes a gap that was found just now.
func (g Gaps) Add(table, cause string) { g[table] = Gap{Cause: cause, At: time.Now().UTC()} }

// AddAll notes that a part of the log is missing.
func (g Gaps) AddAll(tables []*Table, cause string) {
	for _, table := range tables {
		g.Add(table.String(), cause)
	}
	if len(tables) == 0 {
		g.Add(NamedKeys, cause)
	}
}

// Poll asks until the answer is yes: at once, and then less and less often.
func Poll(ctx context.Context, ask func() (bool, error)) error {
	for pause := 200 * time.Microsecond; ; pause = min(pause*3/2, 50*time.Millisecond) {
		if done, err := ask(); done || err != nil {
			return err
		}
		if err := Sleep(ctx, pause); err != nil {
			return err
		}
	}
}

// Sleep ends early, with an error, if ctx does.
func Sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
