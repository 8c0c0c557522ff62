// Package demo runs a whole deployment on one machine: real etcd, Redis and
// memcached servers, and a proxy in front of them.
package demo

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	redisServers   = 4 // the last waits outside the pool, for the user to add
	serversPerZone = 2 // of memcached, in each of two

	prefix       = "/cacheproxy"
	routingKey   = prefix + "/routing"
	startTimeout = 30 * time.Second
	pollInterval = 20 * time.Millisecond
)

// Addresses are where the demo listens. An empty one means the usual port, or
// a free one if that is taken.
type Addresses struct {
	Redis, Memcached, Admin, Etcd string
}

// Defaults are the usual addresses.
var Defaults = Addresses{Redis: "127.0.0.1:6380", Memcached: "127.0.0.1:11212", Admin: "127.0.0.1:9150", Etcd: "127.0.0.1:2379"}

type demo struct {
	Addresses
	out io.Writer
	dir string

	redis, memcached []string // the backends' addresses
	ports            []*localserver.Port
	servers          []*localserver.Server
	client           *clientv3.Client
}

// Run starts everything, prints what to try, and stops it all when ctx ends.
func Run(ctx context.Context, addresses Addresses, out io.Writer, log *zap.Logger) error {
	_, noRedis := localserver.Find("redis-server")
	_, noMemcached := localserver.Find("memcached")
	_, noEtcd := localserver.Find("etcd")
	if err := errors.Join(noRedis, noMemcached, noEtcd); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "cacheproxy-demo-")
	if err != nil {
		return err
	}
	d := &demo{Addresses: addresses, out: out, dir: dir}
	defer d.cleanUp()

	if err := d.chooseAddresses(); err != nil {
		return err
	}
	if d.redis, err = d.startBackends(redisServers, localserver.Redis); err != nil {
		return err
	}
	if d.memcached, err = d.startBackends(2*serversPerZone, localserver.Memcached); err != nil {
		return err
	}
	ownZone := d.servers[redisServers:][:serversPerZone]
	if err := d.writeFiles(); err != nil {
		return err
	}
	if err := d.startEtcd(context.WithoutCancel(ctx)); err != nil {
		return fmt.Errorf("etcd: %w", err)
	}
	ctx, stop := context.WithCancel(ctx)
	var staging sync.WaitGroup
	defer staging.Wait()
	defer stop()
	staging.Go(func() { stageOutages(ctx, d.client, ownZone, log) })
	return d.serve(ctx, log)
}

func (d *demo) path(name string) string { return filepath.Join(d.dir, name) }

func (d *demo) freeAddress() (string, error) {
	port, err := localserver.ReservePort()
	if err != nil {
		return "", err
	}
	d.ports = append(d.ports, port)
	return port.Addr, nil
}

func (d *demo) chooseAddresses() error {
	return errors.Join(
		d.choose(&d.Redis, Defaults.Redis, "--redis"),
		d.choose(&d.Memcached, Defaults.Memcached, "--memcached"),
		d.choose(&d.Admin, Defaults.Admin, "--admin"),
		d.choose(&d.Etcd, Defaults.Etcd, "--etcd"),
	)
}

func (d *demo) choose(addr *string, usual, flag string) (err error) {
	if *addr != "" {
		if err := localserver.CheckFree(*addr); err != nil {
			return fmt.Errorf("%s: %w", flag, err)
		}
		return nil
	}
	if localserver.CheckFree(usual) == nil {
		*addr = usual
	} else if *addr, err = d.freeAddress(); err == nil {
		fmt.Fprintf(d.out, "%s is taken, so this demo uses %s (%s chooses another).\n", usual, *addr, flag)
	}
	return err
}

func (d *demo) startBackends(count int, describe func(addr string, args ...string) localserver.Spec) ([]string, error) {
	var addrs []string
	for range count {
		addr, err := d.freeAddress()
		if err != nil {
			return nil, err
		}
		if err := d.start(describe(addr)); err != nil {
			return nil, err
		}
		addrs = append(addrs, addr)
	}
	return addrs, nil
}

// startEtcd runs a one-member etcd that holds the first routing document.
func (d *demo) startEtcd(ctx context.Context) error {
	peerAddr, err := d.freeAddress()
	if err != nil {
		return err
	}
	if err := d.start(localserver.Etcd(d.Etcd, peerAddr)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	if d.client, err = dialEtcd(d.Etcd); err != nil {
		return err
	}
	_, err = d.client.Txn(ctx).Then(clientv3.OpPut(routingKey, d.firstRouting()), clientv3.OpPut(listenerKey, dialAddress(d.Memcached))).Commit()
	return err
}

func dialEtcd(addr string) (*clientv3.Client, error) {
	return clientv3.New(clientv3.Config{Endpoints: []string{addr}, Logger: zap.NewNop()})
}

func (d *demo) start(spec localserver.Spec) error {
	server, err := localserver.Start(spec)
	if err == nil {
		d.servers = append(d.servers, server)
	}
	return err
}

func (d *demo) cleanUp() {
	if d.client != nil {
		_ = d.client.Close()
	}
	for _, server := range d.servers {
		server.Kill() // they have nothing to save
		server.Stop()
	}
	for _, port := range d.ports {
		port.Release()
	}
	_ = os.RemoveAll(d.dir)
}

// serve runs the proxy until ctx ends.
func (d *demo) serve(ctx context.Context, log *zap.Logger) error {
	cfg, err := config.Load(d.path(processFile))
	if err != nil {
		return err
	}
	program, err := os.Executable()
	if err != nil {
		return err
	}
	running, stop := context.WithCancel(ctx)
	defer stop()
	stopped := make(chan error, 1)
	go func() {
		stopped <- daemon.Run(running, cfg, nil, log)
		stop()
	}()

	if err := d.selfCheck(running); err == nil {
		d.printInstructions(program)
	} else if running.Err() == nil {
		stop()
		return errors.Join(fmt.Errorf("self-check: %w", err), <-stopped)
	}
	return <-stopped
}

// selfCheck waits for the proxy, then sends it a request in each protocol.
func (d *demo) selfCheck(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	ready := localserver.ServesOK("http://" + d.Admin + "/readyz")
	for err := ready(); err != nil; err = ready() {
		if wakeup.Sleep(ctx, pollInterval); ctx.Err() != nil {
			return err
		}
	}
	var client pool.Client
	defer client.Close()
	const key = "self-check"
	get := pool.Request{Wire: []byte("get " + key + "\r\n"), Shape: protocol.NamedItems, Keys: [][]byte{[]byte(key)}}
	redis, memcached := target(protocol.Redis, d.Redis), target(protocol.Memcached, d.Memcached)
	return cmp.Or(
		expect(ctx, &client, redis, ":0\r\n", pool.Command("EXISTS", key)),
		expect(ctx, &client, memcached, "STORED\r\n", pool.Request{Wire: []byte("set " + key + " 0 0 2\r\nok\r\n")}),
		expect(ctx, &client, memcached, "VALUE "+key+" 0 2\r\nok\r\nEND\r\n", get),
		expect(ctx, &client, memcached, "DELETED\r\n", pool.Request{Wire: []byte("delete " + key + "\r\n")}),
	)
}

// target describes a listener of the demo's proxy.
func target(speaks protocol.Name, addr string) pool.Target {
	network, address := routing.SplitAddress(addr)
	return pool.Target{Protocol: speaks, Network: network, Address: address}
}

// expect sends requests that should all draw the same reply.
func expect(ctx context.Context, client *pool.Client, to pool.Target, want string, requests ...pool.Request) error {
	return client.Use(ctx, to, func(conn *pool.Conn) error {
		replies, err := conn.Do(ctx, requests...)
		for _, reply := range replies {
			if string(reply) != want {
				return fmt.Errorf("unexpected reply %.200q", reply)
			}
		}
		return err
	})
}
