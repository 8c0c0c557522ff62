package reshard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/diff"
)

const (
	// giveUpAfter is how long a server may fail before the sweep gives up on it.
	giveUpAfter = 10 * time.Second
	// giveUpEarlyAfter is for a server that the edit removes and that has never
	// answered, which is what replacing a dead one looks like.
	giveUpEarlyAfter = 3 * time.Second
	// minFailures keeps a pause of the sweeper from passing for a server's death.
	minFailures = 3
)

// A Task is what a Job does on its server.
type Task uint8

const (
	// Check looks for strays on a destination.
	Check Task = iota
	// Probe makes sure that a source answers and can reach its destinations.
	Probe
	// Copy fills the new owners of a memcached source's keys.
	Copy
	// Follow fills the new owners of every Redis source's keys, and keeps them up to
	// date until the switch. Its job's server is the one that failed last.
	Follow
	// Purge deletes the keys that have left a source.
	Purge
	// Tidy removes the fence from a Redis destination.
	Tidy
	// Retract deletes what a reshard that was called off copied to a destination.
	Retract
)

// A Job is one server's part of a sweep. It takes one pass or more over the keys.
type Job struct {
	Task  Task
	Node  *diff.Node
	Place routing.Place // where to connect

	sources        []move.Server // those that it goes through
	leftovers      bool          // strays on the server are the fleet's own
	done, answered bool
	silent         bool // the last pass could not reach the server
	failures       int
	failingSince   time.Duration
	trouble        string
}

// A Sweep is the decisions of one proxy's work in one phase. It does no I/O and
// reads no clock. Only Sort may be called concurrently.
type Sweep struct {
	change *diff.Change
	out    []routing.ServerID
	jobs   []*Job
	report plan.ReshardReport
	followState
}

// NewSweep returns the work that the view's reshard has assigned.
func NewSweep(view *plan.View) *Sweep {
	r := view.Plan.Reshard
	s := &Sweep{change: view.Change, out: r.Out, report: plan.ReshardReport{Sweep: r.Sweep.ID}}
	for _, node := range view.Change.Nodes {
		if task, found := destinationTask(r.Phase, node.Protocol); found && node.Destination && !slices.Contains(r.Out, node.ID) {
			s.jobs = append(s.jobs, &Job{Task: task, Node: node, Place: node.New, leftovers: slices.Contains(view.Plan.Leftovers, node.First)})
		}
		task, found := sourceTask(r.Phase, node.Protocol)
		if !found || !node.Source {
			continue
		}
		job := &Job{Task: task, Node: node, Place: node.Old}
		if r.Switched() && node.Old.Address() != node.Address {
			job.Place = node.New
		}
		if task != Probe {
			job.sources = []move.Server{{Node: node, Place: job.Place}}
		}
		switch {
		case r.SkipsSource(node):
			if r.Phase == plan.PhaseCopying && !slices.Contains(r.Revived, node.Address) {
				s.abandoned = append(s.abandoned, job.sources...)
			}
		case task == Follow && s.follower != nil:
			s.follower.sources = append(s.follower.sources, job.sources...)
		default:
			if s.jobs = append(s.jobs, job); task == Follow {
				s.follower = job
			}
		}
	}
	s.holdLimit = r.HoldLimit
	// With every Redis source abandoned, there may still be copies to delete.
	if i := slices.IndexFunc(s.change.Nodes, getsRedisKeys); i >= 0 && r.Phase == plan.PhaseCopying && s.follower == nil {
		s.follower = &Job{Task: Follow, Node: s.change.Nodes[i], Place: s.change.Nodes[i].New}
		s.jobs = append(s.jobs, s.follower)
	}
	return s
}

func getsRedisKeys(node *diff.Node) bool {
	return node.Destination && node.Protocol == protocol.Redis
}

// destinationTask is what a phase does on a server that gets keys, if anything.
func destinationTask(phase plan.Phase, speaks protocol.Name) (task Task, found bool) {
	switch phase {
	case plan.PhaseChecking:
		return Check, true
	case plan.PhasePurging:
		return Tidy, speaks == protocol.Redis
	}
	return Retract, phase == plan.PhaseRetracting
}

// sourceTask is what a phase does on a server that loses keys, if anything.
func sourceTask(phase plan.Phase, speaks protocol.Name) (task Task, found bool) {
	switch {
	case phase == plan.PhaseChecking:
		return Probe, true
	case phase == plan.PhaseCopying && speaks == protocol.Redis:
		return Follow, true
	case phase == plan.PhaseCopying:
		return Copy, true
	}
	return Purge, phase == plan.PhasePurging
}

// Pending returns the jobs that need another pass. They may run side by side.
func (s *Sweep) Pending() []*Job {
	if s.report.Refusal != "" {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(s.jobs), func(j *Job) bool { return j.done })
}

// A Batch is keys that need the same thing done.
type Batch struct {
	To     routing.Place // their owner in the new table
	Delete bool          // from the job's server; otherwise they are moved
	Keys   [][]byte
}

// A Pass is the outcome of one scan of a job's server.
type Pass struct {
	// Strays and Clashes count those that stand in the way of the edit.
	Strays, Clashes int
	// Answered is set once the server has given keys.
	Answered bool
	// ScanErr is a failure of the job's own server, and WorkErr that of a batch
	// or a probe, which may be a destination's.
	ScanErr, WorkErr error
}

// Sort says what to do about keys found on the job's server, and counts them in pass.
func (s *Sweep) Sort(job *Job, keys [][]byte, pass *Pass) (batches []Batch) {
	pass.Answered = true
	sought := diff.Leaves
	if job.Task == Check || job.Task == Retract {
		sought = diff.Stray
	}
	add := func(key []byte, to routing.Place) {
		i := slices.IndexFunc(batches, func(b Batch) bool { return b.To == to })
		if i < 0 {
			i, batches = len(batches), append(batches, Batch{To: to, Delete: sought == diff.Stray || job.Task == Purge})
		}
		batches[i].Keys = append(batches[i].Keys, key)
	}
	for _, key := range keys {
		// Each of a key's holders offers it, so it is enough that any has it.
		if job.Task == Copy {
			recipients, _ := s.change.RecipientsFrom(job.Node, key)
			for _, to := range inService(s.change, s.out, recipients) {
				add(key, to)
			}
			continue
		}
		fate, to := s.change.Fate(job.Node, key)
		switch {
		case job.Task == Check && fate == diff.Clashes:
			pass.Clashes++
		case job.Task == Check && fate == diff.Stray && !to.Pool.Reshard.Strays.Deletes(job.leftovers):
			pass.Strays++
		case fate == sought:
			add(key, to)
		}
	}
	return batches
}

// Count adds to the progress.
func (s *Sweep) Count(scanned, moved, deleted int) {
	s.report.Scanned += int64(scanned)
	s.report.Moved += int64(moved)
	s.report.Deleted += int64(deleted)
}

// Finish takes in a pass that ended at now, by a monotonic clock.
func (s *Sweep) Finish(job *Job, pass Pass, now time.Duration) {
	job.answered = job.answered || pass.Answered || pass.ScanErr == nil
	switch {
	case pass.Strays > 0:
		s.Refuse(fmt.Sprintf("%s already holds %d stray keys that the edit would hand to it; remove them, or set strays: delete", job.Place, pass.Strays))
	case pass.Clashes > 0:
		s.Refuse(fmt.Sprintf("%s holds %d keys for one listener that keys moved for another could collide with; remove them, or use reshard: swap", job.Place, pass.Clashes))
	case errors.Is(pass.WorkErr, move.ErrImpossible) && job.Task != Purge && job.Task != Retract:
		s.Refuse(pass.WorkErr.Error())
	case pass.ScanErr != nil || pass.WorkErr != nil:
		s.fail(job, pass, now)
	default:
		job.done, job.trouble = true, ""
	}
}

func (s *Sweep) fail(job *Job, pass Pass, now time.Duration) {
	silent := unreachable(pass.ScanErr)
	// Time spent on other trouble does not count towards a server's death.
	if job.failures++; job.failures == 1 || silent && (!job.silent || pass.Answered) {
		job.failures, job.failingSince = 1, now
	}
	job.silent = silent
	job.trouble = feature.Trouble(fmt.Sprintf("%s: %v", job.Place, cmp.Or(pass.ScanErr, pass.WorkErr)))
	wait := giveUpAfter
	if job.Task == Probe && silent && !job.answered && job.Node.New.Pool == nil {
		wait = giveUpEarlyAfter
	}
	switch {
	case job.failures < minFailures || now-job.failingSince < wait:
	case job.Task == Tidy:
		job.done, job.trouble = true, ""
	case job.Task == Retract, job.Task == Purge:
		job.done, job.trouble = true, ""
		s.report.Unclean = append(slices.Clip(s.report.Unclean), job.Place.ID())
		if job.Task == Purge {
			s.report.Dead = append(slices.Clip(s.report.Dead), job.Node.Address)
		}
	case silent && job.Task != Check:
		job.done, job.trouble = true, ""
		s.report.Dead = append(slices.Clip(s.report.Dead), job.Node.Address)
	default:
		s.Refuse("keys cannot be moved: " + job.trouble)
	}
}

// unreachable tells a server that does not answer from one that answers with an
// error, and from the proxy's own trouble.
func unreachable(err error) bool {
	// Every errno is a net.Error, whatever call it came from.
	if errors.As(err, new(*fs.PathError)) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
		return false
	}
	var network net.Error
	return errors.As(err, &network) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, context.DeadlineExceeded)
}

// Refuse ends the sweep, and has the leader reject the edit.
func (s *Sweep) Refuse(cause string) {
	if s.report.Refusal == "" {
		s.report.Refusal = feature.Trouble(cause)
	}
}

// Report returns what the leader needs to know.
func (s *Sweep) Report() plan.ReshardReport {
	report := s.report
	for _, job := range s.jobs {
		servers := max(len(job.sources), 1)
		report.Servers += servers
		switch {
		case job.done || job == s.follower && s.caughtUp:
			report.ServersDone += servers
			continue
		case job != s.follower:
			report.ToFreeze = nil // their writes need not wait for the other servers
		}
		report.Trouble = cmp.Or(report.Trouble, job.trouble)
	}
	report.Done = report.ServersDone == report.Servers && report.Refusal == ""
	return report
}
