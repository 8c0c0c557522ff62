package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/etcd"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// The demo and Zone meet in the demo's etcd, so that only the demo ends a process.
const (
	// listenerKey has the address of the demo's memcached listener.
	listenerKey = "/demo/memcached"
	// outageKey keeps the proxy's zone dead. It has a lease, so the zone returns however Zone ends.
	outageKey      = "/demo/zone-outage"
	outageLeaseTTL = 10 // seconds

	proxyZone, otherZone = "a", "b"
	replicatedPool       = "pages"

	zoneLimit = time.Minute
	findLimit = 5 * time.Second
	// steadyLines is how many lines show each lasting state.
	steadyLines = 2
)

// stageOutages kills the servers while outageKey exists, until ctx ends.
func stageOutages(ctx context.Context, client *clientv3.Client, servers []*localserver.Server, log *zap.Logger) {
	for news := range client.Watch(ctx, outageKey, clientv3.WithRev(1)) {
		for _, event := range news.Events {
			for _, server := range servers {
				if event.Type == clientv3.EventTypePut {
					server.Kill()
				} else if err := server.Restart(); err != nil {
					log.Error("a server of the demo did not start again", zap.Error(err))
				}
			}
		}
	}
}

// A zoneShow is one run of Zone.
type zoneShow struct {
	out      io.Writer
	client   *clientv3.Client
	operator *etcd.Operator
	pool     *routing.Pool
	load     *load
	started  time.Time
	total    tally
}

// Zone has a running demo kill the memcached servers of one zone and start them again.
// Meanwhile it reads and writes through the proxy, and prints what a client sees.
func Zone(ctx context.Context, etcdAddr string, out io.Writer) error {
	if err := checkLoopback(etcdAddr); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, zoneLimit)
	defer cancel()
	client, err := dialEtcd(etcdAddr)
	if err != nil {
		return err
	}
	defer client.Close()
	listener, err := findListener(ctx, client)
	if err != nil {
		return fmt.Errorf("no demo is running with its etcd at %s: %w", etcdAddr, err)
	}
	if err := checkLoopback(listener); err != nil {
		return fmt.Errorf("the demo's --memcached: %w", err)
	}
	operator, err := etcd.NewOperator(ctx, config.Etcd{Endpoints: []string{etcdAddr}, Prefix: prefix})
	if err != nil {
		return err
	}
	defer operator.Close()
	s := &zoneShow{out: out, client: client, operator: operator, load: newLoad(listener)}
	if err = s.run(ctx); err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return fmt.Errorf("the pool did not heal within %v", zoneLimit)
	}
	return err
}

func findListener(ctx context.Context, client *clientv3.Client) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, findLimit)
	defer cancel()
	found, err := client.Get(ctx, listenerKey)
	if err != nil {
		return "", err
	} else if len(found.Kvs) == 0 {
		return "", errors.New("that etcd is not a demo's")
	}
	return string(found.Kvs[0].Value), nil
}

func (s *zoneShow) run(ctx context.Context) error {
	if err := s.findPool(ctx); err != nil {
		return err
	}
	stop, err := s.load.start(ctx)
	if err != nil {
		return err
	}
	defer stop()
	fmt.Fprintf(s.out, "Reading and writing %d keys of pool %s, through a proxy in zone %s.\n", loadKeys, replicatedPool, proxyZone)
	fmt.Fprintln(s.out, " TIME  READS    HITS  WRITES  SERVERS")
	s.started = time.Now()
	if err := s.watchUntil(ctx, s.healed); err != nil {
		return err
	}
	if err := s.outage(ctx); err != nil {
		return err
	}
	if err := s.watchUntil(ctx, s.healed); err != nil {
		return err
	}
	stop()
	s.total.add(s.load.take())
	t := s.total
	fmt.Fprintf(s.out, "The pool healed. Of %d reads, %d missed, %d failed and %d were stale.\n", t.reads, t.misses, t.failedReads, t.stale)
	fmt.Fprintf(s.out, "Of %d writes, %d failed, and the longest gap between two good ones was %v.\n", t.writes, t.failedWrites, t.longestGap.Round(time.Millisecond))
	return nil
}

func (s *zoneShow) findPool(ctx context.Context) error {
	survey, err := s.operator.Survey(ctx)
	if err != nil {
		return err
	}
	if p := survey.Plan; p != nil {
		for _, pool := range leader.Parse(p.Routing).Table.Identify(p.Identities).ReplicatedPools() {
			if pool.Name == replicatedPool {
				s.pool = pool
				return nil
			}
		}
	}
	return fmt.Errorf("the demo has no replicated pool named %s", replicatedPool)
}

// outage lasts until the fleet has gone on without the zone.
func (s *zoneShow) outage(ctx context.Context) error {
	lease, err := s.client.Grant(ctx, outageLeaseTTL)
	if err != nil {
		return err
	}
	if _, err := s.client.Put(ctx, outageKey, "", clientv3.WithLease(lease.ID)); err != nil {
		return err
	}
	fmt.Fprintf(s.out, "Zone %s's servers are killed.\n", proxyZone)
	if _, err := s.client.KeepAlive(ctx, lease.ID); err != nil {
		return err
	}
	if err := s.watchUntil(ctx, s.zoneOut); err != nil {
		return err
	}
	fmt.Fprintln(s.out, "They start again, empty.")
	_, err = s.client.Revoke(ctx, lease.ID)
	return err
}

func (s *zoneShow) healed(r *plan.Replication) bool {
	return len(r.Absences) == 0 && len(r.Unsynced) == 0
}

func (s *zoneShow) zoneOut(r *plan.Replication) bool {
	for i, state := range r.Service(s.pool).States {
		if s.pool.Servers[i].Zone == proxyZone && state != plan.Out {
			return false
		}
	}
	return true
}

// watchUntil prints lines until a few in a row have shown a state.
func (s *zoneShow) watchUntil(ctx context.Context, reached func(*plan.Replication) bool) error {
	for steady := 0; steady < steadyLines; {
		wakeup.Sleep(ctx, lineInterval)
		survey, err := s.operator.Survey(ctx)
		if err != nil {
			return err
		} else if survey.Plan == nil {
			return errors.New("the demo's fleet has lost its plan")
		}
		s.printLine(survey)
		if steady++; !reached(&survey.Plan.Replication) {
			steady = 0
		}
	}
	return nil
}

func (s *zoneShow) printLine(survey fleet.Survey) {
	t, hits := s.load.take(), "-"
	if s.total.add(t); t.reads > 0 {
		hits = terminal.Percent(float64(t.reads-t.misses-t.failedReads) / float64(t.reads))
	}
	var absent []string
	for i, state := range survey.Plan.Replication.Service(s.pool).States {
		if state != plan.InService {
			absent = append(absent, fmt.Sprintf("%s %s", s.pool.Servers[i].Name, state))
		}
	}
	servers := "all in service"
	if len(absent) > 0 {
		servers = terminal.Line(strings.Join(absent, ", "))
	}
	fmt.Fprintf(s.out, "%4.1fs  %5d  %6s  %6d  %s\n", time.Since(s.started).Seconds(), t.reads, hits, t.writes-t.failedWrites, servers)
}
