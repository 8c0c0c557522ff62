package scenario

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/datadriven"

	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

const (
	// etcdLimit is a little under the largest request that etcd takes.
	etcdLimit = 1535 << 10
	// maxPlans is far more than one command can lead to.
	maxPlans = 20
)

func TestScenarios(t *testing.T) {
	scripts, _ := filepath.Glob("testdata/*.txt")
	if len(scripts) == 0 {
		t.Fatal("no scripts")
	}
	for _, script := range scripts {
		t.Run(strings.TrimSuffix(filepath.Base(script), ".txt"), func(t *testing.T) {
			t.Parallel()
			f := &fleet{Input: leader.Input{Steps: node.Steps(), Now: time.Unix(1e9, 0)}}
			saved := map[string]fleet{}
			datadriven.RunTest(t, script, func(t *testing.T, d *datadriven.TestData) string {
				c := &command{T: t, data: d, unread: slices.Clone(d.CmdArgs)}
				switch d.Cmd {
				case "save":
					saved[c.text("as")] = f.clone()
				case "rewind":
					*f = saved[c.text("to")].clone()
				default:
					f.do(c)
					if f.lead(c); c.out.Len() == 0 {
						c.printf("no change")
					}
				}
				if len(c.unread) > 0 {
					d.Fatalf(t, "unknown member or argument: %v", c.unread)
				}
				return c.out.String()
			})
		})
	}
}

// A fleet is a leader, and what it knows of its members.
type fleet struct {
	leader.Input
	text    string // of the last document, without padding
	stalled []string
	view    *plan.View
}

func (f fleet) clone() fleet {
	f.Members, f.Vanished, f.stalled = slices.Clone(f.Members), slices.Clone(f.Vanished), slices.Clone(f.stalled)
	return f
}

// lead runs the leader until it has nothing to publish.
func (f *fleet) lead(c *command) {
	for range maxPlans {
		var behind []string
		number := int64(1)
		if f.Plan != nil {
			number += f.Plan.Generation.Number
			for i := range f.Members {
				m := &f.Members[i]
				if !slices.Contains(f.stalled, m.ID) {
					f.follow(m)
				}
				if f.Plan.Awaits(m) && m.Drained != f.Plan.Generation {
					behind = append(behind, m.ID)
				}
			}
		}
		f.Nonce = fmt.Sprint("n", number)
		var next *plan.Plan
		if f.Newest.Exists() {
			next = leader.Next(&f.Input)
		}
		if next != nil {
			f.publish(c, next)
			continue
		}
		if len(behind) > 0 {
			c.printf("(yet to drain: %s)", strings.Join(behind, " "))
		}
		if wait := f.Wait(); wait > 0 {
			c.printf("(timer: %v)", wait)
		}
		return
	}
	c.Fatalf("the leader never rests:\n%s", c.out.String())
}

// follow has a member drain the plan, or stand down if that is of too late a level.
func (f *fleet) follow(m *plan.Member) {
	switch keptOut := plan.ErrNewerFormat.Error(); {
	case m.Level < f.Plan.MinLevel:
		m.Fault = keptOut
	case m.Fault == "" || m.Fault == keptOut:
		m.Fault, m.Drained = "", f.Plan.Generation
	}
}

// publish requires that etcd would take the plan, and that proxies could follow it.
func (f *fleet) publish(c *command, next *plan.Plan) {
	if size := len(plan.Encode(next)); size > etcdLimit {
		c.Fatalf("a plan of %d KiB", size>>10)
	}
	view := &plan.View{Plan: next}
	if next.Routing.Exists() {
		var err error
		if view, err = plan.Compile(next, f.view, &plan.View{Plan: &plan.Plan{Routing: f.Newest.Document}, Table: f.Newest.Table}); err != nil {
			c.Fatal(err)
		}
	}
	if f.view == nil || f.view.Plan.Generation != next.Generation {
		c.printf("plan %d", next.Generation.Number)
	}
	for _, line := range changes(f.view, view) {
		c.printf("  %s", line)
	}
	f.view, f.Plan, f.InForce = view, next, leader.Parse(next.Routing, f.InForce, f.Newest)
}
