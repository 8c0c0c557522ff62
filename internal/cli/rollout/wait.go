package rollout

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/schollz/progressbar/v3"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/daemon/admin"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	waitPoll = 100 * time.Millisecond
	// maxAbsence lets a wait outlast an election in etcd or a proxy's restart.
	maxAbsence = 20 * time.Second
	// logInterval spaces out lines of progress within one step.
	logInterval = 5 * time.Second
	// lastStep is the progress when only the last barrier is left.
	lastStep = 0.95
)

// ErrUnsettled marks a wait that ended before the fleet had settled.
var ErrUnsettled = errors.New("the edit is stored, but the fleet has not settled")

// Progress is how far an edit has come.
type Progress struct {
	Done   float64 // from 0 to 1
	Step   string
	Detail string
}

// Wait shows the progress of a stored document until the fleet has settled on
// it. It fails if the document is rejected or replaced, or if ctx ends.
func Wait(ctx context.Context, operator *etcd.Operator, document plan.Document, out io.Writer) error {
	show, finish := newDisplay(out)
	defer finish()
	progress, lastSeen := Progress{Step: "no answer from etcd"}, time.Now()
	for {
		survey, err := operator.Survey(ctx)
		if survey.WrittenAt <= document.Revision && routing.Written(survey.Document.Text) == routing.Written(document.Text) {
			document = survey.Document // the same edit, with what discovery has found
		}
		switch rejected := rejection(survey, document); {
		case errors.Is(err, etcd.ErrUnavailable):
		case err != nil:
			return err
		case rejected != nil:
			return fmt.Errorf("the fleet rejected revision %d: %s", document.Revision, rejected.Cause)
		case survey.Document != document:
			return fmt.Errorf("%w: revision %d was replaced before the fleet was seen to settle", etcd.ErrConflict, document.Revision)
		case survey.Leader == "":
			progress = Progress{Step: "no proxy is running"}
		case survey.Settled():
			show(Progress{Done: 1, Step: "settled"})
			return nil
		default:
			progress, lastSeen = progressOf(survey), time.Now()
		}
		show(progress)
		if time.Since(lastSeen) > maxAbsence {
			if err != nil {
				return fmt.Errorf("the edit is stored, but then: %w", err)
			}
			return fmt.Errorf("%w: %s", ErrUnsettled, progress)
		}
		if wakeup.Sleep(ctx, waitPoll); ctx.Err() != nil {
			return fmt.Errorf("%w: %s", ErrUnsettled, progress)
		}
	}
}

func progressOf(survey fleet.Survey) Progress {
	p := survey.Plan
	switch {
	case p == nil:
		return Progress{Step: "waiting for the leader", Detail: admin.DescribeWait(survey)}
	case len(survey.Unfenced()) > 0:
		return Progress{Step: "stopping a proxy that vanished", Detail: survey.Unfenced()[0].ID}
	case p.Reshard != nil && p.Reshard.To != survey.Document.Revision:
		return Progress{Step: fmt.Sprint("waiting for the reshard to revision ", p.Reshard.To)}
	case p.Reshard != nil:
		sweep := admin.DescribeReshard(p, survey.Members).Progress
		progress := Progress{Done: lastStep * shareOf(p.Reshard, sweep), Step: string(p.Reshard.Phase), Detail: sweep.Trouble}
		if sweep.Trouble == "" && sweep.Servers > 0 {
			progress.Detail = fmt.Sprintf("%d/%d servers, %d keys moved", sweep.ServersDone, sweep.Servers, sweep.Moved)
		}
		return progress
	case !p.Handled(survey.Document) && len(p.Outages) > 0:
		return Progress{Step: "waiting for the leader", Detail: fmt.Sprintf("server %s is %s", p.Outages[0].Server, p.Outages[0].State)}
	case !p.Handled(survey.Document):
		why := admin.DescribeWait(survey)
		if why == "" {
			return Progress{Step: "waiting for the leader"}
		}
		if refill := describeRefill(survey); refill != "" {
			why += " (" + refill + ")"
		}
		return Progress{Step: "waiting", Detail: why}
	case p.Replication.Sweep != "":
		return Progress{Done: lastStep, Step: "refilling replicas", Detail: describeRefill(survey)}
	}
	switched := 0
	for _, member := range survey.Members {
		if member.Drained == p.Generation {
			switched++
		}
	}
	return Progress{Done: lastStep, Step: "switching", Detail: fmt.Sprintf("%d/%d proxies", switched, len(survey.Members))}
}

func describeRefill(survey fleet.Survey) string {
	switch refill := admin.DescribeRefill(survey.Plan, survey.Members); {
	case refill == nil:
		return ""
	case refill.Trouble != "":
		return "the refill is held up: " + refill.Trouble
	default:
		return fmt.Sprintf("%.0f%% done, %d keys copied", 100*refill.Progress, refill.Copied)
	}
}

// shareOf weighs a phase that goes through every key far above one that does not.
func shareOf(r *plan.Reshard, sweep plan.ReshardReport) float64 {
	var done, total float64
	for _, phase := range r.Phases {
		weight := 1.0
		if phase.Sweeps() && phase != plan.PhaseChecking {
			weight = 18
		}
		switch {
		case phase != r.Phase:
		case r.Swept && phase.Sweeps(): // the report has gone with its assignment
			done = total + weight
		default:
			done = total + weight*sweep.Share()
		}
		total += weight
	}
	return done / max(total, 1)
}

func (p Progress) String() string {
	if p.Detail == "" {
		return p.Step
	}
	return p.Step + ": " + terminal.Line(p.Detail)
}

// newDisplay draws a bar on a terminal, and elsewhere writes lines fit for a log.
func newDisplay(out io.Writer) (show func(Progress), finish func()) {
	columns, _, isTerminal := terminal.Size(out)
	if !isTerminal {
		var last Progress
		var at time.Time
		return func(p Progress) {
			if p.Step != last.Step || p != last && time.Since(at) > logInterval {
				last, at = p, time.Now()
				fmt.Fprintf(out, "%3.0f%% %s\n", 100*p.Done, p)
			}
		}, func() {}
	}
	const barWidth, decoration = 20, 16
	bar := progressbar.NewOptions(100, progressbar.OptionSetWriter(out), progressbar.OptionSetWidth(barWidth),
		progressbar.OptionSetPredictTime(false), progressbar.OptionShowDescriptionAtLineEnd())
	return func(p Progress) {
		// A line that wraps cannot be drawn over.
		bar.Describe(fmt.Sprintf("%.*s", max(columns-barWidth-decoration, 20), p))
		_ = bar.Set(int(100 * p.Done)) // progress that cannot be shown fails nothing
	}, func() { fmt.Fprintln(out) }
}
