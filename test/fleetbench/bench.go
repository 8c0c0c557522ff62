package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

const (
	// firstServers is few, as this process has a socket for each member and witness.
	firstServers = 4
	// joinsAtOnce is how many members start together.
	joinsAtOnce = 25
)

// A bench is one fleet, with its etcd and its servers.
type bench struct {
	*table
	size int

	ctx      context.Context
	cleanups []func()
	etcdAddr string
	client   *clientv3.Client
	plans    *planLog
	// servers has one more than the first document lists.
	servers      []string
	listed       int
	edited, rate int

	leader, victim, proxy *guest
	members               []*member
	// warnings counts lost sessions and leases, which mean that the machine is too slow.
	warnings warnings
	// idleRate is what a second costs with no change.
	idleRate spending
}

func (b *bench) onStop(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

func (b *bench) stop() {
	b.warnings.Store(shownWarnings) // members that have left go on to say that they cannot serve
	for _, cleanup := range slices.Backward(b.cleanups) {
		cleanup()
	}
}

func (b *bench) start() (err error) {
	if err := b.startServers(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	b.ctx, b.plans = ctx, watchPlans(ctx, b.client)
	b.onStop(func() { cancel(); running.Wait() })

	revision, err := b.edit(firstServers)
	if err != nil {
		return err
	}
	if b.leader, err = b.startGuest(plainRole); err != nil {
		return err
	}
	if err := b.awaitSettled(revision); err != nil {
		return err
	}
	if b.victim, err = b.startGuest(plainRole); err != nil {
		return err
	}
	if b.proxy, err = b.startGuest(proxyRole); err != nil {
		return err
	}
	before, err := b.spent()
	for others := b.size - 3; err == nil && len(b.members) < others; {
		for range min(joinsAtOnce, others-len(b.members)) {
			m, err := newMember(fmt.Sprintf("app%05d", len(b.members)), b.etcdAddr, b.warnings.log())
			if err != nil {
				return err
			}
			b.members = append(b.members, m)
			running.Go(func() { m.run(ctx) })
		}
		err = b.awaitMembers(fmt.Sprint(len(b.members), " members to join"), func(m *member) bool { return m.node.State().View != nil })
	}
	if err != nil {
		return err
	}
	used, err := b.spentSince(before)
	b.add("start: seconds, and etcd's CPU seconds", "%.1f, %.1f", used.seconds, used.etcdCPU)
	return err
}

func (b *bench) startServers() error {
	var addrs [2 + firstServers + 1]string
	for i := range addrs {
		port, err := localserver.ReservePort()
		if err != nil {
			return err
		}
		b.onStop(port.Release)
		addrs[i] = port.Addr
	}
	b.etcdAddr, b.servers = addrs[0], addrs[2:]
	// etcd's usual timing, since quick heartbeats would count as its idle work.
	specs := []localserver.Spec{localserver.Etcd(addrs[0], addrs[1], "--heartbeat-interval", "100", "--election-timeout", "1000")}
	for _, addr := range b.servers {
		specs = append(specs, localserver.Redis(addr))
	}
	for _, spec := range specs {
		server, err := localserver.Start(spec)
		if err != nil {
			return err
		}
		b.onStop(server.Stop)
	}
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{b.etcdAddr}, Logger: zap.NewNop()})
	if b.client = client; err == nil {
		b.onStop(func() { _ = client.Close() })
	}
	return err
}

// edit puts a new document with so many servers. With as many as before it costs one plan.
func (b *bench) edit(servers int) (revision int64, err error) {
	b.edited, b.listed = b.edited+1, servers
	document := fmt.Sprintf("pools:\n  %s:\n    protocol: redis\n    reshard_rate: %d\n    servers:\n", poolName, b.rate+b.edited)
	for i, addr := range b.servers[:servers] {
		document += fmt.Sprintf("      - {name: s%d, address: %q}\n", i, addr)
	}
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	response, err := b.client.Put(ctx, prefix+"/routing", document)
	if err != nil {
		return 0, err
	}
	return response.Header.Revision, nil
}

func await(what string, done func() bool) error {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s", patience, what)
		}
	}
	return nil
}

// await gives up on a fleet that is losing its leases, which would only go on doing so.
func (b *bench) await(what string, done func() bool) error {
	overloaded := func() bool { return b.warnings.Load() > int64(b.size) }
	err := await(what, func() bool { return overloaded() || done() })
	if overloaded() {
		return fmt.Errorf("waiting for %s, the members lost touch with etcd: this machine is too busy for so many", what)
	}
	return err
}

func (b *bench) awaitMembers(what string, done func(*member) bool) error {
	rest := b.members
	return b.await(what, func() bool {
		for len(rest) > 0 && done(rest[0]) {
			rest = rest[1:]
		}
		return len(rest) == 0
	})
}

// awaitSettled waits for a document to be in force, with witnesses and no reshard.
func (b *bench) awaitSettled(revision int64) error {
	err := b.await(fmt.Sprint("revision ", revision), func() bool {
		p := b.plans.newest()
		return p.Routing.Revision == revision && p.Reshard == nil && len(p.Witnesses) > 0 || p.Rejection != nil
	})
	if r := b.plans.newest().Rejection; r != nil {
		return fmt.Errorf("the edit was rejected: %s", r.Cause)
	}
	return err
}
