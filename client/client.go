// Package client makes a Go program a member of a cacheproxy fleet, with no proxy in
// between. It runs the proxy's own routing, pools, copies and failover inside the
// program, so the fleet's guarantees hold between it and every other member.
//
// The program keeps the cache client that it has, and gives it a dialer:
//
//	member, err := client.Join(ctx, client.Config{
//		Etcd:  client.Etcd{Endpoints: []string{"etcd:2379"}},
//		Pools: []client.Pool{{Name: "sessions", Protocol: client.Redis}},
//	})
//	if err != nil {
//		return err
//	}
//	defer member.Close()
//	rdb := redis.NewClient(&redis.Options{Dialer: member.Dialer("sessions")})
//
// The package has no global state, holds no thread, handles no signal and changes no
// setting of the runtime. Members in one process are independent of each other.
package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/node"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	readyPollInterval = 2 * time.Millisecond
	// surveyInterval spaces out a misfit's reads of the whole fleet.
	surveyInterval = 500 * time.Millisecond
)

// A Member is one program's place in a fleet. It is safe for concurrent use.
type Member struct {
	node      *node.Node
	keyring   *credentials.Keyring
	needs     []plan.Need
	listeners map[string]*config.Listener // by pool
	// misfit says why the routing document in force does not suit the member.
	misfit atomic.Pointer[error]
	closed atomic.Bool
	close  func() error
}

// Join registers with a fleet, and returns once the member can serve. It waits for
// etcd and for a first routing document until ctx ends, but fails at once if the
// document does not suit cfg. After that ctx has no effect: the member stays until Close.
func Join(ctx context.Context, cfg Config) (*Member, error) {
	m, err := start(cfg)
	if err == nil {
		if err = m.awaitReady(ctx); err == nil {
			return m, nil
		}
		_ = m.Close() // it has no requests to drop
	}
	return nil, fmt.Errorf("cacheproxy: joining the fleet: %w", err)
}

func start(cfg Config) (*Member, error) {
	settings, err := cfg.resolve()
	if err != nil {
		return nil, err
	}
	m := &Member{keyring: settings.NewKeyring(), listeners: map[string]*config.Listener{}}
	for _, listener := range settings.Listeners {
		m.needs = append(m.needs, plan.Need{Pool: listener.Pool, Protocol: listener.Protocol})
		m.listeners[listener.Pool] = &listener
	}
	self := fleet.NewMember("", m.needs)
	self.Secrets = settings.Allowlist()
	metrics, err := register(cfg.Registerer, self.ID)
	if err != nil {
		return nil, err
	}
	log, silence := newLogger(cfg.Logger)
	m.node, err = node.New(node.Options{
		Config: settings, Keyring: m.keyring, Self: self, Guest: true, Standby: !cfg.StandForLeader, Applied: m.follow, Log: log,
	})
	if err != nil {
		metrics.unregister()
		return nil, err
	}
	m.close = sync.OnceValue(func() error {
		m.closed.Store(true)
		defer silence()
		metrics.unregister()
		return m.node.Stop()
	})
	metrics.show(m.node.Collector())
	m.node.Start()
	return m, nil
}

func (m *Member) follow(view *plan.View) { m.misfit.Store(new(m.check(view.Table))) }

// check says why a table does not suit the member.
func (m *Member) check(table *routing.Table) error {
	return cmp.Or(plan.CheckNeeds(m.needs, table), table.CheckSecrets(m.keyring.Vet))
}

func (m *Member) awaitReady(ctx context.Context) error {
	var surveyed time.Time
	for pause := readyPollInterval; ; pause = min(pause+pause/4, surveyInterval) {
		cause := m.ready()
		if cause == nil {
			return nil
		}
		p := m.node.Fleet.State().Plan
		if p != nil && !p.Routing.Exists() && p.Rejection != nil {
			cause = fmt.Errorf("%w: %s", cause, p.Rejection.Cause)
		}
		if p != nil && (p.Rejection != nil || m.unsuited() != nil) && time.Since(surveyed) > surveyInterval {
			surveyed = time.Now()
			if err := m.lastingMisfit(ctx); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", ctx.Err(), cause)
		case <-time.After(pause):
		}
	}
}

// lastingMisfit returns an error only if waiting cannot help, as it can while a newer
// document is on its way into force, or the first was rejected for another member's sake.
func (m *Member) lastingMisfit(ctx context.Context) error {
	if survey, err := m.node.Fleet.Survey(ctx); err == nil && survey.Plan != nil && survey.Plan.Handled(survey.Document) {
		if table := leader.Parse(cmp.Or(survey.Plan.Routing, survey.Document)).Table; table != nil {
			return m.check(table)
		}
	}
	return nil
}

func (m *Member) unsuited() error {
	if misfit := m.misfit.Load(); misfit != nil {
		return *misfit
	}
	return nil
}

func (m *Member) ready() error {
	if m.closed.Load() {
		return net.ErrClosed
	}
	return cmp.Or(m.node.Ready(), m.unsuited())
}

// Ready returns why requests would fail, or nil. It answers from memory, and suits a
// readiness probe. A member that has lost its fleet mends that by itself.
func (m *Member) Ready() error {
	if err := m.ready(); err != nil {
		return fmt.Errorf("cacheproxy: %w", err)
	}
	return nil
}

// Dialer returns a function that connects to one of the Config's pools, for go-redis's
// Options.Dialer or gomemcache's Client.DialContext. It ignores the network and the
// address. Its connections speak the pool's protocol, and use no socket.
//
// After Close the function fails with [net.ErrClosed].
func (m *Member) Dialer(pool string) func(ctx context.Context, network, address string) (net.Conn, error) {
	listener := m.listeners[pool]
	return func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
		if err = ctx.Err(); listener == nil {
			err = errors.New("it is not in Config.Pools")
		} else if err == nil {
			conn, err = m.node.Proxy.Connect(listener)
		}
		if err != nil {
			return nil, fmt.Errorf("cacheproxy: dialing pool %q: %w", pool, err)
		}
		return conn, nil
	}
}

// Close answers the requests that were sent, closes the connections and leaves the
// fleet. It fails if it had to drop requests that were still waiting after 10 seconds.
// Further calls wait for the first, and return the same.
func (m *Member) Close() error {
	if err := m.close(); err != nil {
		return fmt.Errorf("cacheproxy: closed before every request was answered: %w", err)
	}
	return nil
}
