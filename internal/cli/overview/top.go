package overview

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// rosterLife is how long a live view goes by one list of the members, which is all
// that it asks of etcd.
const rosterLife = 15 * time.Second

// A TopSource takes one reading.
type TopSource func(context.Context) top.Report

// TopAt reads the admin ports at some addresses.
func TopAt(reader admin.TopReader, addresses []string) TopSource {
	var members []plan.Member
	for _, address := range slices.Compact(slices.Sorted(slices.Values(addresses))) {
		members = append(members, plan.Member{ID: address})
	}
	return func(ctx context.Context) top.Report {
		return admin.GatherTop(ctx, members, func(ctx context.Context, m *plan.Member) (top.Report, error) { return reader.At(ctx, m.ID) })
	}
}

// TopOfFleet reads every member's. It outlasts a loss of etcd, with the members that it knew.
func TopOfFleet(reader admin.TopReader, survey fleet.Survey, operator *etcd.Operator) TopSource {
	members, listed := survey.Members, time.Now()
	return func(ctx context.Context) top.Report {
		if time.Since(listed) > rosterLife {
			if survey, err := operator.Survey(ctx); err == nil {
				members = survey.Members
			}
			listed = time.Now()
		}
		return admin.GatherTop(ctx, members, reader.OfMember)
	}
}

// A TopScreen shows what is in the cache.
type TopScreen struct {
	Order    string // one of TopOrders
	Rows     int    // of each table; 0 for the usual
	Interval time.Duration
	Out      io.Writer
}

// Print shows one reading, unless no proxy gave any.
func (s TopScreen) Print(ctx context.Context, read TopSource, asJSON bool) error {
	const usualRows = 20
	report := read(ctx)
	switch {
	case report.Proxies == 0 && len(report.Silent) == 0:
		return errors.New("no proxy is running")
	case report.Proxies == 0:
		return fmt.Errorf("no proxy could be read; %s: %s", report.Silent[0].Proxy, report.Silent[0].Cause)
	}
	if s.sort(&report); asJSON {
		return terminal.JSON(s.Out, report, "  ")
	}
	rows := s.Rows
	if rows == 0 {
		rows = usualRows
	}
	_, err := io.WriteString(s.Out, topText(report, func([]int, int) []int { return []int{rows, rows, rows, rows} }))
	return err
}

// Run redraws a terminal until ctx ends. The last reading stays on it.
func (s TopScreen) Run(ctx context.Context, read TopSource) error {
	const home, clearLine, clearBelow, noWrap, wrap = "\x1b[H", "\x1b[K", "\x1b[J", "\x1b[?7l", "\x1b[?7h"
	start := "\x1b[2J"
	for report := read(ctx); ctx.Err() == nil; report, start = read(ctx), "" {
		s.sort(&report)
		_, height, _ := terminal.Size(s.Out)
		text := time.Now().Format(time.TimeOnly) + "  " + topText(report, func(lengths []int, otherLines int) []int {
			if s.Rows > 0 {
				return []int{s.Rows, s.Rows, s.Rows, s.Rows}
			}
			return shareOut(height-1-otherLines, lengths)
		})
		lines := slices.Collect(strings.Lines(text))
		text = clearLine + strings.Join(lines[:min(len(lines), max(height-1, 1))], clearLine)
		if _, err := io.WriteString(s.Out, start+home+noWrap+text+clearBelow+wrap); err != nil {
			return err
		}
		wakeup.Sleep(ctx, s.Interval)
	}
	return nil
}

// shareOut deals lines to tables of some lengths. The first gets two for each of another's.
func shareOut(lines int, lengths []int) []int {
	shares := make([]int, len(lengths))
	for range max(lines, 1) {
		for _, i := range []int{0, 1, 2, 3, 0} {
			if shares[i] < lengths[i] && (lines > 0 || shares[i] == 0) {
				shares[i]++
				lines--
			}
		}
	}
	return shares
}
