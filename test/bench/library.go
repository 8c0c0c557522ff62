//go:build linux

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

const libraryRow = "%-10s %5s %7s %-14s %8s %7s %7s %10s %18s %18s %18s\n"

func printLibraryHeading(options) {
	fmt.Printf("\nLibrary: a Go application reads single keys from %d backends, as a member of the fleet or through a sidecar.\n", backendCount)
	fmt.Println("With 1 CPU, application and sidecar share the proxy's; with 2 they may also use the backends'. CPU is theirs together.")
	fmt.Printf("Ratios are over the library. %q is one backend and no routing.\n\n", direct.name)
	fmt.Printf(libraryRow, "protocol", "CPUs", "callers", "through", "req/s", "p50 µs", "p99 µs", "CPU µs/req", "p50 ratio", "p99 ratio", "CPU ratio")
}

// An application is a running test/bench/app.
type application struct {
	runner
	pids    []int // its own and its sidecar's
	orders  io.Writer
	answers io.Reader
}

func (l *lab) compareLibrary() error {
	program := filepath.Join(l.dir, "app")
	if out, err := exec.Command("go", "build", "-o", program, "github.com/cacheproxy/cacheproxy/test/bench/app").CombinedOutput(); err != nil {
		return fmt.Errorf("building the application: %w\n%s", err, out)
	}
	other, err := firstOwnCPU()
	if err != nil {
		return err
	}
	for count, cpus := range []string{strconv.Itoa(l.proxyCPU), fmt.Sprintf("%d,%d", l.proxyCPU, other)} {
		apps, err := l.startApplications(program, cpus)
		if err != nil {
			return err
		}
		for _, callers := range []int{1, l.connections} {
			if err := l.raceApplications(apps, callers); err != nil {
				return err
			}
			for _, a := range apps {
				median := func(of figure, decimals int) string { return fmt.Sprintf("%.*f", decimals, a.series(of).median()) }
				ratio := func(of figure) string { return a.over(&apps[0].runner, of).withSpread(2) }
				fmt.Printf(libraryRow, l.protocol, strconv.Itoa(count+1), strconv.Itoa(callers), a.name,
					median(throughput, 0), median(p50, 0), median(p99, 0), median(cpu, 1), ratio(p50), ratio(p99), ratio(cpu))
			}
		}
		l.closeFrom(0)
	}
	return nil
}

// startApplications returns the library's first. It and the sidecars are one fleet.
func (l *lab) startApplications(program, cpus string) (apps []*application, err error) {
	at := site{}
	if at.backends, err = l.startBackends(backendCount + 1); err != nil {
		return nil, err
	}
	lone := at.backends[backendCount]
	at.backends = at.backends[:backendCount]
	if at.dir, err = os.MkdirTemp(l.dir, ""); err != nil {
		return nil, err
	}
	routingFile, err := at.writeFile("routing.yaml",
		fmt.Sprintf("pools:\n  main:\n    protocol: %s\n    timeout: 5s\n    servers:\n%s", l.protocol, at.each("      - {name: s%[1]d, address: %[2]q}\n")))
	if err != nil {
		return nil, err
	}
	etcd, etcdErr := l.startEtcd(routingFile)
	tcp, err := l.reserve()
	if err := errors.Join(etcdErr, err); err != nil {
		return nil, err
	}
	socket := filepath.Join(at.dir, "socket")
	for _, way := range []struct{ name, flag, address, listen string }{
		{"library", "-etcd", etcd, ""},
		{"sidecar, unix", "-address", socket, "unix:" + socket},
		{"sidecar, TCP", "-address", tcp, tcp},
		{direct.name, "-address", lone, ""},
	} {
		a := &application{}
		if a.name = way.name; way.listen != "" {
			pid, err := l.startSidecar(at, cpus, etcd, way.listen)
			if err != nil {
				return nil, err
			}
			a.pids = append(a.pids, pid)
		}
		if err := l.startApplication(a, exec.Command("taskset", "--cpu-list", cpus, program, "-protocol", l.protocol.name, way.flag, way.address)); err != nil {
			return nil, err
		}
		apps = append(apps, a)
	}
	return apps, nil
}

func (l *lab) startSidecar(at site, cpus, etcd, listen string) (pid int, err error) {
	admin, err := l.reserve()
	if err != nil {
		return 0, err
	}
	path, err := at.writeFile("cacheproxy.yaml",
		fmt.Sprintf("admin: %s\nthreads: 1\netcd: {endpoints: [%q]}\nlisteners: [{protocol: %s, address: %q, pool: main}]\n", admin, etcd, l.protocol, listen))
	if err != nil {
		return 0, err
	}
	server, err := l.start(localserver.Spec{
		Program: "taskset", Args: []string{"--cpu-list", cpus, l.binary, "serve", "--config", path}, Ready: localserver.ServesOK("http://" + admin + "/readyz"),
	})
	if err != nil {
		return 0, err
	}
	return server.Pid(), nil
}

func (l *lab) startApplication(a *application, cmd *exec.Cmd) error {
	var inErr, outErr error
	a.orders, inErr = cmd.StdinPipe()
	a.answers, outErr = cmd.StdoutPipe()
	cmd.Stderr = os.Stderr
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		return err
	}
	l.cleanups = append(l.cleanups, func() { _ = errors.Join(cmd.Process.Kill(), cmd.Wait()) })
	a.pids = append(a.pids, cmd.Process.Pid)
	return a.call(1, time.Millisecond) // waits for it to store the keys
}

// raceApplications discards the first round, which opens the connections.
func (l *lab) raceApplications(apps []*application, callers int) error {
	for round := range l.rounds + 1 {
		for i := range apps {
			a := apps[(i+round)%len(apps)]
			if err := a.call(callers, l.duration); err != nil {
				return err
			}
			if round == 0 {
				a.samples = nil
			}
		}
	}
	return nil
}

// call has the application take one turn.
func (a *application) call(callers int, duration time.Duration) error {
	before, beforeErr := a.cpuTime()
	var requests, median, tail float64
	_, orderErr := fmt.Fprintln(a.orders, callers, int64(duration))
	_, answerErr := fmt.Fscanln(a.answers, &requests, &median, &tail)
	after, afterErr := a.cpuTime()
	if err := errors.Join(beforeErr, orderErr, answerErr, afterErr); err != nil {
		return fmt.Errorf("%s: %w", a.name, err)
	}
	const microsecond = float64(time.Microsecond)
	a.samples = append(a.samples, sample{
		throughput: requests / duration.Seconds(), p50: median / microsecond, p99: tail / microsecond, cpu: float64(after-before) / microsecond / requests,
	})
	return nil
}

func (a *application) cpuTime() (total time.Duration, err error) {
	for _, pid := range a.pids {
		used, err := usageOf(pid)
		if err != nil {
			return 0, err
		}
		total += used.cpu
	}
	return total, nil
}

// firstOwnCPU returns one that vacateCPU has left to the backends.
func firstOwnCPU() (cpu int, err error) {
	var allowed unix.CPUSet
	for err = unix.SchedGetaffinity(0, &allowed); err == nil && !allowed.IsSet(cpu); {
		cpu++
	}
	return cpu, err
}
