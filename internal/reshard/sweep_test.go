package reshard

import (
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/bulk"
)

// replacing returns the sweep of a phase in which one server gives way to another.
func replacing(t *testing.T, speaks string, phase plan.Phase) *Sweep {
	on := func(address string) plan.Document {
		return plan.Document{Revision: 1, Text: "pools: {main: {protocol: " + speaks + ", servers: [{address: '" + address + "'}]}}"}
	}
	p := &plan.Plan{Routing: on("old:1"), Reshard: &plan.Reshard{Other: on("new:1"), Homes: []string{"main"}, Phase: phase, HoldLimit: time.Second}}
	if p.Reshard.Switched() {
		p.Routing, p.Reshard.Other = p.Reshard.Other, p.Routing
	}
	view, err := plan.Compile(p, nil)
	if err != nil {
		t.Fatal(err)
	}
	return NewSweep(view)
}

func TestWhatALastingFailureLeadsTo(t *testing.T) {
	silence, reply := Pass{ScanErr: io.EOF}, Pass{ScanErr: errors.New("LOADING")}
	dialing := func(call string, errno syscall.Errno) Pass {
		return Pass{ScanErr: &net.OpError{Op: "dial", Err: os.NewSyscallError(call, errno)}}
	}
	diskFull := Pass{ScanErr: &fs.PathError{Op: "write", Path: "spool", Err: syscall.ENOSPC}}
	for name, test := range map[string]struct {
		phase plan.Phase
		task  Task
		pass  Pass
		want  string
		after time.Duration
	}{
		"source dead from the start":        {plan.PhaseChecking, Probe, silence, "dead", giveUpEarlyAfter},
		"source dies after the switch":      {plan.PhasePurging, Purge, silence, "unclean", giveUpAfter},
		"source answers with errors":        {plan.PhaseCopying, Copy, reply, "refused", giveUpAfter},
		"destination dead from the start":   {plan.PhaseChecking, Check, silence, "refused", giveUpAfter},
		"destination dead while retracting": {plan.PhaseRetracting, Retract, silence, "unclean", giveUpAfter},
		"source refuses connections":        {plan.PhaseCopying, Copy, dialing("connect", syscall.ECONNREFUSED), "dead", giveUpAfter},
		"the proxy's disk is full":          {plan.PhaseCopying, Copy, diskFull, "refused", giveUpAfter},
		"the proxy has no descriptor left":  {plan.PhaseCopying, Copy, dialing("socket", syscall.EMFILE), "refused", giveUpAfter},
	} {
		sweep, got, now := replacing(t, "memcached", test.phase), "waits", time.Duration(0)
		for ; now < time.Minute; now += time.Second {
			for _, job := range sweep.Pending() {
				if job.Task == test.task {
					sweep.Finish(job, test.pass, now)
				}
			}
			switch report := sweep.Report(); {
			case report.Refusal != "":
				got = "refused"
			case len(report.Unclean) > 0:
				got = "unclean"
			case len(report.Dead) > 0:
				got = "dead"
			case report.Done:
				got = "done"
			}
			if got != "waits" {
				break
			}
		}
		if got != test.want || now != test.after {
			t.Errorf("%s: %s after %v", name, got, now)
		}
	}
}

func TestWhatFailedAttemptsLeadTo(t *testing.T) {
	for name, test := range map[string]struct {
		atSource, opened bool
		err              error
		dead             bool
		after            time.Duration
	}{
		"the source is silent":              {true, false, io.EOF, true, giveUpAfter},
		"the source answers with errors":    {true, false, errors.New("LOADING"), false, giveUpAfter},
		"the source keeps hanging up later": {true, true, io.EOF, false, maxRestarts * time.Second},
		"the destination is silent":         {false, false, io.EOF, false, giveUpAfter},
		"the destination has no room":       {false, true, move.ErrImpossible, false, 0},
	} {
		sweep, now := replacing(t, "redis", plan.PhaseCopying), time.Duration(0)
		culprit := sweep.Work().Destinations[0]
		if test.atSource {
			culprit = sweep.Work().Sources[0]
		}
		for ; now < time.Minute; now += time.Second {
			if sweep.FinishAttempt(bulk.Blame(culprit.Place, test.err), test.opened, now); len(sweep.Pending()) == 0 {
				break
			}
		}
		if report := sweep.Report(); now != test.after || len(report.Dead) > 0 != test.dead || report.Refusal == "" != test.dead {
			t.Errorf("%s: after %v: %+v", name, now, report)
		}
	}
}

func TestOnlyAQuickAndWholeRoundAsksForTheHold(t *testing.T) {
	sweep, whole := replacing(t, "redis", plan.PhaseCopying), move.Round{Whole: true}
	if sweep.FinishRound(whole, "", time.Second); sweep.Report().Done {
		t.Fatal("done after a round as long as a hold")
	}
	if sweep.FinishRound(whole, "", time.Millisecond); !sweep.Report().Done {
		t.Fatal("not done after a quick round")
	}
	if sweep.FinishRound(move.Round{}, "hold", 0); sweep.Report().Done || sweep.Report().FinishedHold != "" {
		t.Fatalf("a round that left a key out gave %+v", sweep.Report())
	}
	for range maxSlowTime / time.Second {
		sweep.FinishRound(whole, "", time.Second)
	}
	if sweep.Report().Refusal == "" {
		t.Fatal("rounds that stay slow are not refused")
	}
}

func TestASweepSkipsOnlyTheDatabaseThatIsOut(t *testing.T) {
	on := func(address string) plan.Document {
		servers := "servers: [{address: '" + address + "'}]"
		return plan.Document{Revision: 1, Text: "pools: {a: {protocol: redis, " + servers + "}, b: {protocol: redis, database: 1, " + servers + "}}"}
	}
	r := &plan.Reshard{Other: on("new:1"), Homes: []string{"a", "b"}, Phase: plan.PhaseCopying, Out: []routing.ServerID{"redis://old:1/0"}}
	view, err := plan.Compile(&plan.Plan{Routing: on("old:1"), Reshard: r}, nil)
	if err != nil {
		t.Fatal(err)
	}
	if sources := NewSweep(view).Work().Sources; len(sources) != 1 || sources[0].Node.Database != 1 {
		t.Fatalf("got %+v", sources)
	}
}
