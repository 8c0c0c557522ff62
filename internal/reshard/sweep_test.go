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
)

// replacing returns the sweep of a phase in which one server gives way to another.
// They are Redis servers unless only memcached has the phase.
func replacing(t *testing.T, phase plan.Phase) *Sweep {
	speaks := "redis"
	if phase == plan.PhaseCopying || phase == plan.PhaseRetracting {
		speaks = "memcached"
	}
	on := func(address string) plan.Document {
		return plan.Document{Revision: 1, Text: "pools: {main: {protocol: " + speaks + ", servers: [{address: '" + address + "'}]}}"}
	}
	p := &plan.Plan{Routing: on("old:1"), Reshard: &plan.Reshard{Other: on("new:1"), Homes: []string{"main"}, Phase: phase}}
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
		"source dead from the start":        {plan.PhaseChecking, Probe, silence, "dead", briefPatience},
		"source dies after the switch":      {plan.PhaseMoving, Migrate, silence, "dead", patience},
		"source answers with errors":        {plan.PhaseMoving, Migrate, reply, "waits", time.Minute},
		"destination dead from the start":   {plan.PhaseChecking, Check, silence, "refused", patience},
		"destination dies after the switch": {plan.PhaseMoving, Migrate, Pass{WorkErr: io.EOF}, "waits", time.Minute},
		"destination dead while retracting": {plan.PhaseRetracting, Retract, silence, "done", patience},
		"source refuses connections":        {plan.PhaseCopying, Copy, dialing("connect", syscall.ECONNREFUSED), "dead", patience},
		"the proxy's disk is full":          {plan.PhaseCopying, Copy, diskFull, "refused", patience},
		"the proxy has no descriptor left":  {plan.PhaseMoving, Migrate, dialing("socket", syscall.EMFILE), "waits", time.Minute},
	} {
		sweep, got, now := replacing(t, test.phase), "waits", time.Duration(0)
		for ; now < time.Minute; now += time.Second {
			for _, job := range sweep.Pending() {
				if job.Task == test.task {
					sweep.Finish(job, test.pass, now)
				}
			}
			if report := sweep.Report(); report.Refusal != "" {
				got = "refused"
				break
			} else if len(report.Dead) > 0 {
				got = "dead"
				break
			} else if report.Done {
				got = "done"
				break
			}
		}
		if got != test.want || now != test.after {
			t.Errorf("%s: %s after %v", name, got, now)
		}
	}
}

func TestRedisIsSweptUntilAPassFindsNothing(t *testing.T) {
	sweep := replacing(t, plan.PhaseMoving)
	job, pass := sweep.Pending()[0], Pass{}
	if batches := sweep.Sort(job, [][]byte{[]byte("k")}, &pass); len(batches) != 1 || batches[0].Delete || batches[0].To.Address() != "new:1" {
		t.Fatalf("got %+v", batches)
	}
	if sweep.Finish(job, pass, 0); sweep.Report().Done {
		t.Fatal("done after a pass that found a key")
	}
	if sweep.Finish(job, Pass{}, 0); !sweep.Report().Done {
		t.Fatal("not done after an empty pass")
	}
}
