//go:build linux

package main

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// vacateCPU moves this process, and so every child it starts, off one CPU and
// returns that CPU's number.
func vacateCPU() (int, error) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return 0, err
	}
	if allowed.Count() < 2 {
		return 0, errors.New("two CPUs are needed: one for the proxy and one for the load")
	}
	cpu := 0
	for cpus := allowed.Count(); allowed.Count() == cpus; cpu++ {
		allowed.Clear(cpu)
	}

	// Affinity belongs to a thread, and one not yet moved may start another.
	moved := map[string]bool{}
	for again := true; again; {
		again = false
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return 0, err
		}
		for _, thread := range threads {
			if moved[thread.Name()] {
				continue
			}
			moved[thread.Name()], again = true, true
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetaffinity(id, &allowed); err != nil && !errors.Is(err, unix.ESRCH) {
				return 0, err
			}
		}
	}
	return cpu - 1, nil
}

// usage is what a process has cost so far.
type usage struct {
	// cpu is the user and system time of all its threads, living or ended. It is the
	// scheduler's own count in nanoseconds, where /proc/PID/stat has only ticks.
	cpu      time.Duration
	resident int // bytes
}

func usageOf(pid int) (usage, error) {
	if pid == 0 {
		return usage{}, nil
	}
	const schedulerClock = 2
	var used unix.Timespec
	// The clock's id is made as clock_getcpuclockid(3) makes it.
	if err := unix.ClockGettime(^int32(pid)<<3|schedulerClock, &used); err != nil {
		return usage{}, fmt.Errorf("reading the CPU time of process %d: %w", pid, err)
	}
	statm, err := os.ReadFile(fmt.Sprintf("/proc/%d/statm", pid))
	if err != nil {
		return usage{}, err
	}
	var mapped, resident int
	_, err = fmt.Sscan(string(statm), &mapped, &resident)
	return usage{time.Duration(used.Nano()), resident * os.Getpagesize()}, err
}
