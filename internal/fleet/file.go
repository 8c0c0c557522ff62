package fleet

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/fleet/stamp"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/filewatch"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// File is a fleet of one that takes its document from a file.
type File struct {
	*follower
	name   string
	reload <-chan os.Signal

	accepted reading
	versions int64
	input    leader.Input
	survey   atomic.Pointer[Survey]

	steward *steward
	company stamp.Company
	vigil   vigil
	// joined is false while the plan in force, if any, may not be the one that the servers remember.
	joined          bool
	missedSome      bool
	refusedFailover bool
}

// A reading is the file's text, or why it could not be read.
type reading struct{ text, failure string }

// NewFile reads the routing file, and fails unless it can be put in force. A
// signal on reload has it read again at once.
func NewFile(name string, reload <-chan os.Signal, self plan.Member, path DataPath, log *zap.Logger) (*File, error) {
	f := &File{follower: newFollower(self, stamp.Files, path, log), name: name, reload: reload}
	f.state.Leading, f.input.Alone = true, true
	f.company.Self, f.company.Visited = stamp.Beat{Proxy: self.ID, Seat: self.AdminSocket}, f.visited
	f.survey.Store(&Survey{})
	f.accept(f.read())
	err := f.input.Newest.Err
	if err == nil {
		err = plan.CheckNeeds(self.Needs, f.input.Newest.Table)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return f, nil
}

// ShareSeat implements Node.
func (f *File) ShareSeat() { f.company.SharedSeat = true }

// Run implements Node.
func (f *File) Run(ctx context.Context) {
	ticks := filewatch.Ticks(ctx, f.name)
	previous := f.accepted
	f.steward = f.newSteward(ctx, stamp.BeatInterval)
	// The beat, not the stamp's epoch, is what holds others back, so a stamp is always put back.
	f.steward.keeper.Company, f.steward.keeper.Entitled = &f.company, func() bool { return true }
	for {
		var retry <-chan time.Time
		if f.lead(); !f.joined {
			retry = time.After(stamp.BeatInterval / 2)
		}
		select {
		case <-retry:
		case <-f.steward.changed:
		case <-alarm(&f.input):
		case <-ctx.Done():
			f.company.Leave(f.answering())
			return
		case <-f.draining:
			f.drained()
		case <-f.news:
			f.takeNews()
		case <-f.reload:
			// What a document was rejected for, such as strays, may have been put right.
			if previous = f.read(); previous != f.accepted || f.input.Plan != nil && f.input.Plan.Rejection != nil {
				f.accept(previous)
			}
		case tick := <-ticks:
			// Half of a file being written in place can be a valid document with fewer
			// servers, so a change must hold for two readings.
			current := f.read()
			tick <- current == previous && current.failure == ""
			if current != previous {
				previous = current
			} else if current != f.accepted {
				f.accept(current)
			}
		}
	}
}

// Survey implements Node.
func (f *File) Survey(context.Context) (Survey, error) { return *f.survey.Load(), nil }

func (f *File) read() reading {
	text, err := yamlfile.ReadFile(f.name)
	if err != nil {
		return reading{failure: err.Error()}
	}
	return reading{text: string(text)}
}

func (f *File) accept(r reading) {
	f.accepted = r
	f.versions++
	if r.failure != "" {
		f.input.Newest = leader.Parsed{Err: fmt.Errorf("cannot read the routing file: %s", r.failure)}
		return
	}
	f.input.Newest = leader.Parse(plan.Document{Revision: f.versions, Text: r.text}, f.input.InForce)
}

func (f *File) lead() {
	in := &f.input
	in.Members = []plan.Member{f.member}
	if !f.joined || f.overtaken() {
		fault := ""
		if err := f.join(); err != nil {
			if fault = err.Error(); fault != f.State().Fault {
				f.log.Error("cannot serve", zap.Error(err))
			}
		}
		f.joined = fault == ""
		f.update(func(s *State) { s.Fault = fault })
	}
	if f.joined {
		if f.draining == nil {
			f.setOvertaken(false)
		}
		parseInForce(in)
		in.Findings = f.steward.findings(in)
		in.Findings.Epoch, _ = f.epochs()
		f.heedCompany(in)
		if next := f.decide(in); next != nil {
			f.publish(next)
			f.steward.signal() // the next step may need no barrier
		}
	}
	f.survey.Store(&Survey{Plan: in.Plan, Document: in.Newest.Document, Leader: f.member.ID, Members: in.Members})
}
