package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"

	"go.uber.org/zap"
)

var (
	guestOf = flag.String("guest-of", "", "internal: be one member of the fleet at this etcd")
	role    = flag.String("role", "", "internal: that member's role")
)

// The roles of a guest.
const (
	plainRole = "member"
	dyingRole = "dies-in-hold"
	proxyRole = "proxy"
)

// A guest is a member in a process of its own.
type guest struct {
	questions io.Writer
	answers   *bufio.Reader
	kill      func()
}

// startGuest returns once the member has a plan.
func (b *bench) startGuest(role string) (*guest, error) {
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(program, "-guest-of", b.etcdAddr, "-lease-ttl", leaseTTL.String(), "-role", role)
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	g := &guest{questions: in, answers: bufio.NewReader(out), kill: sync.OnceFunc(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })}
	b.onStop(g.kill)
	_, err = g.cpu()
	return g, err
}

// ask sends an empty line, and reads the values on the line that answers it.
func (g *guest) ask(values ...any) (err error) {
	if _, err = fmt.Fprintln(g.questions); err == nil {
		_, err = fmt.Fscanln(g.answers, values...)
	}
	return err
}

func (g *guest) cpu() (seconds float64, err error) {
	err = g.ask(&seconds)
	return seconds, err
}

// beGuest answers each line of input with its CPU time, and ends with the input.
func beGuest() error {
	if *role == proxyRole {
		return beProxy()
	}
	m, err := newMember(fmt.Sprint("guest", os.Getpid()), *guestOf, zap.NewNop())
	if err != nil {
		return err
	}
	if *role == dyingRole {
		m.onHold = func() { os.Exit(1) }
	}
	go m.run(context.Background())
	if err := await("a plan", func() bool { return m.node.State().View != nil }); err != nil {
		return err
	}
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		fmt.Println(ownCPU())
	}
	return nil
}
