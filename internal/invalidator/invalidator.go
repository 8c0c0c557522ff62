// Package invalidator follows a database's log, and deletes the keys of the rows that
// change through a proxy.
//
// A session of package postgres or mysql reads the log into a queue. The deleter
// (deleter.go) takes from that, waits until the changes are visible, deletes, and only
// then confirms the position. Any failure ends the session, and the next one starts
// from the saved position: a delete is safe to repeat.
package invalidator

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
	"github.com/cacheproxy/cacheproxy/internal/invalidator/mysql"
	"github.com/cacheproxy/cacheproxy/internal/invalidator/postgres"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// An Invalidator does the work of one Config.
type Invalidator interface {
	// Run follows the log until ctx ends. It fails only if it finds something to
	// change before it has first followed, or stood by.
	Run(ctx context.Context, log *zap.Logger) error
	// Check returns advice, and what must change as a change.Problems. It changes nothing.
	Check(ctx context.Context) (advice []string, err error)
	// Acknowledge forgets the recorded gaps, and describes them.
	Acknowledge(ctx context.Context) ([]string, error)
}

// New returns the Invalidator of a Config.
func New(c *Config) Invalidator {
	keyring := credentials.NewKeyring(c.dir, nil)
	if spec := c.Source.MySQL; spec != nil {
		source := &mysql.Source{Name: c.Name, URL: spec.reader(c.dir), TLS: spec.TLS, Tables: c.tables}
		return &follower[mysql.Mark]{config: c, keyring: keyring, connect: source.Connect}
	}
	source := &postgres.Source{Name: c.Name, URL: c.Source.Postgres.reader(c.dir), Tables: c.tables}
	for _, replica := range c.Source.Postgres.Replicas {
		source.Replicas = append(source.Replicas, replica.reader(c.dir))
	}
	return &follower[postgres.Mark]{config: c, keyring: keyring, connect: source.Connect}
}

func (f *follower[M]) Check(ctx context.Context) (advice []string, err error) {
	ctx = credentials.NewContext(ctx, f.keyring)
	session, err := f.connect(ctx)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	findings, err := session.Check(ctx)
	if err != nil {
		return nil, err
	}
	problems := slices.Concat(findings.Blocking, findings.Partial)
	proxy := &target{spec: f.config.Target}
	defer proxy.close()
	if err := proxy.check(ctx); err != nil {
		problems.Addf("the target cannot be used: %v", err)
	}
	if len(problems) > 0 {
		return findings.Advice, problems
	}
	return findings.Advice, nil
}

func (f *follower[M]) Acknowledge(ctx context.Context) (forgotten []string, err error) {
	ctx = credentials.NewContext(ctx, f.keyring)
	session, err := f.connect(ctx)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	if gaps, err := session.Gaps(ctx, nil); err != nil || len(gaps) == 0 {
		return nil, err
	}
	_, err = session.Gaps(ctx, func(gaps change.Gaps) {
		forgotten = describe(gaps)
		clear(gaps)
	})
	return forgotten, err
}

func describe(gaps change.Gaps) (lines []string) {
	for _, table := range slices.Sorted(maps.Keys(gaps)) {
		lines = append(lines, fmt.Sprintf("%s: %s, found at %s", table, gaps[table].Cause, gaps[table].At.Format(time.RFC3339)))
	}
	return lines
}

// isProblem reports whether an error lists things to change.
func isProblem(err error) bool {
	_, ok := errors.AsType[change.Problems](err)
	return ok
}

func oneLine(err error) string { return strings.Join(strings.Fields(err.Error()), " ") }
