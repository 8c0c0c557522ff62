//go:build linux

package main

import (
	"errors"
	"fmt"
	"os/exec"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// idleTime takes in the slowest timer, that of Go's periodic collection.
const idleTime = 130 * time.Second

var onEtcd = ours{etcd: true}.named("on etcd, leading")

func printIdleHeading(opts options) {
	fmt.Printf("\nIdle: the share of a core used in %v with %d silent clients, a while after load.\n\n", idleTime, opts.connections)
}

func (l *lab) compareIdle() error {
	runners, err := l.prepareAll(append(l.proxies(), onEtcd), plain)
	if err != nil {
		return err
	}
	time.Sleep(2 * restTime) // for the hot-key sketch to forget that load
	before := make([]usage, len(runners))
	for i, r := range runners {
		if before[i], err = usageOf(r.pid); err != nil {
			return err
		}
	}
	time.Sleep(idleTime)
	for i, r := range runners {
		after, err := usageOf(r.pid)
		if err != nil {
			return err
		}
		fmt.Printf("%-10s %-16s %8.3f%%\n", l.protocol, r.name, 100*(after.cpu-before[i].cpu).Seconds()/idleTime.Seconds())
	}
	return nil
}

// startEtcd returns the address of an etcd that holds a routing document.
func (l *lab) startEtcd(routingFile string) (string, error) {
	addr, err := l.reserve()
	peerAddr, peerErr := l.reserve()
	if err := errors.Join(err, peerErr); err != nil {
		return "", err
	}
	if _, err := l.start(localserver.Etcd(addr, peerAddr)); err != nil {
		return "", err
	}
	if out, err := exec.Command(l.binary, "apply", routingFile, "--etcd", addr).CombinedOutput(); err != nil {
		return "", fmt.Errorf("applying the routing document: %w\n%s", err, out)
	}
	return addr, nil
}
