package topology

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// listenTimeout is how long a subscription may be silent before it is made anew.
const listenTimeout = time.Minute

// sentinelSource resolves master names. A server is used only while it says
// itself that it is a primary, or cannot be asked and nothing has replaced it.
type sentinelSource struct {
	pool               *routing.Pool
	sentinels, servers *nodes
	masters            []master // as in pool.Servers
}

// A master is what earlier rounds found out about one name.
type master struct {
	primary  string // the one in use, if any
	replicas []string

	// The newest configuration heard of:
	epoch int64
	named string
	early bool // named was promoted in a failover that epoch may not count yet
}

// An opinion is one sentinel's view of one master.
type opinion struct {
	epoch    int64
	primary  string
	promoted string // the replica that a failover under way has chosen
	replicas []string
	troubled bool
}

func (s *sentinelSource) discover(ctx context.Context) (shards []routing.Shard, troubled bool, err error) {
	count := len(s.pool.Servers)
	shards = make([]routing.Shard, count)
	troubles, errs := make([]bool, count), make([]error, count)
	each(count, func(i int) {
		name, m := s.pool.Servers[i].Name, &s.masters[i]
		troubles[i], errs[i] = s.update(ctx, name, m)
		shards[i] = routing.Shard{Name: name, Address: m.primary}
		for _, address := range m.replicas {
			if address != m.primary {
				shards[i].Replicas = append(shards[i].Replicas, routing.Replica{Address: address, State: routing.ReplicaUnfit})
			}
		}
	})
	return shards, slices.Contains(troubles, true), errors.Join(errs...)
}

func (s *sentinelSource) memory() memory {
	masters := map[string]master{}
	for i, server := range s.pool.Servers {
		masters[server.Name] = s.masters[i]
	}
	return memory{masters: masters}
}

func (s *sentinelSource) update(ctx context.Context, name string, m *master) (troubled bool, err error) {
	view, allAnswered, err := s.consult(ctx, name)
	believed := false
	switch {
	case err != nil:
		view.primary, view.replicas = m.primary, m.replicas
	case allAnswered && view.epoch < m.epoch: // they have all started afresh
		believed = true
	case m.outdates(view) && s.stands(ctx, m.named, view, allAnswered):
		view.primary, view.promoted = m.named, ""
	default:
		believed = true
	}
	var confirmed bool
	m.primary, confirmed = s.confirm(ctx, view, m.primary)
	m.replicas = view.replicas
	if believed {
		m.epoch, m.named = view.epoch, view.primary
		if m.early = view.promoted != "" && view.promoted == m.primary; m.early {
			m.named = view.promoted
		}
	}
	return err == nil && (view.troubled || !confirmed), err
}

// outdates reports whether a view is older than one heard before, as that of a
// sentinel on the wrong side of a partition is.
func (m *master) outdates(view opinion) bool {
	return view.epoch < m.epoch || view.epoch == m.epoch && m.early && view.primary != m.named && view.promoted != m.named
}

// stands reports whether the primary of a newer configuration still counts against
// an older view. One that is silent gives way only if every sentinel has answered.
func (s *sentinelSource) stands(ctx context.Context, primary string, older opinion, allAnswered bool) bool {
	if older.primary == primary {
		return !allAnswered
	}
	fields, err := s.servers.info(ctx, primary)
	if err != nil {
		return !allAnswered
	}
	return fields["role"] == "master"
}

// consult asks every sentinel, and believes the newest configuration.
func (s *sentinelSource) consult(ctx context.Context, name string) (newest opinion, allAnswered bool, err error) {
	opinions, errs := make([]opinion, len(s.pool.Sentinel)), make([]error, len(s.pool.Sentinel))
	each(len(opinions), func(i int) { opinions[i], errs[i] = s.ask(ctx, s.pool.Sentinel[i], name) })
	if !slices.Contains(errs, nil) {
		// One that answers, as with "No such master", says more than one that is down.
		return opinion{}, false, errs[max(0, slices.IndexFunc(errs, refused))]
	}
	opinions = slices.DeleteFunc(opinions, func(o opinion) bool { return o.primary == "" })
	newest = slices.MaxFunc(opinions, func(a, b opinion) int { return cmp.Compare(a.epoch, b.epoch) })
	for _, o := range opinions {
		if o.epoch == newest.epoch {
			newest.promoted, newest.troubled = cmp.Or(newest.promoted, o.promoted), newest.troubled || o.troubled
		}
	}
	return newest, len(opinions) == len(errs), nil
}

func (s *sentinelSource) ask(ctx context.Context, sentinel, name string) (o opinion, err error) {
	state, err := redis.StringMap(s.sentinels.ask(ctx, sentinel, "SENTINEL", "MASTER", name))
	if err != nil {
		return o, err
	}
	o.epoch, _ = strconv.ParseInt(state["config-epoch"], 10, 64)
	o.troubled = state["flags"] != "master"
	if o.troubled || s.pool.ReplicaReads != nil {
		replicas, err := redis.Values(s.sentinels.ask(ctx, sentinel, "SENTINEL", "REPLICAS", name))
		if err != nil {
			return o, err
		}
		for _, fields := range replicas {
			replica, _ := redis.StringMap(fields, nil)
			address := net.JoinHostPort(replica["ip"], replica["port"])
			if slices.Contains(strings.Split(replica["flags"], ","), "promoted") {
				o.promoted = address
			}
			if s.pool.ReplicaReads != nil {
				o.replicas = append(o.replicas, address)
			}
		}
		slices.Sort(o.replicas)
	}
	o.primary = net.JoinHostPort(state["ip"], state["port"])
	return o, nil
}

// confirm picks the primary. The chosen replica counts as soon as it has been
// promoted, which is up to a second before any sentinel announces the switch.
func (s *sentinelSource) confirm(ctx context.Context, view opinion, current string) (primary string, confirmed bool) {
	for _, address := range slices.Compact([]string{view.promoted, view.primary, current}) {
		if address == "" {
			continue
		}
		switch fields, err := s.servers.info(ctx, address); {
		case err == nil && fields["role"] == "master":
			return address, true
		case err == nil && address == current:
			current = "" // demoted
		case err != nil && address == current && address == view.promoted:
			return current, false // silence is no reason to go back
		case err != nil && address == view.primary && address != current && !view.troubled:
			return "", false // replaced, by a server that we cannot reach
		}
	}
	return current, false
}

// listen calls alert at each of a sentinel's events, until ctx ends.
func (n *nodes) listen(ctx context.Context, address string, alert func(), log *zap.Logger) {
	warned := false
	for ; ctx.Err() == nil; sleep(ctx, calmInterval) {
		conn, err := n.dial(ctx, address)
		if err != nil {
			continue
		}
		release := context.AfterFunc(ctx, func() { _ = conn.Close() })
		events := redis.PubSubConn{Conn: conn}
		for err = events.PSubscribe("*"); err == nil; {
			switch event := events.ReceiveWithTimeout(listenTimeout).(type) {
			case error:
				err = event
			case redis.Subscription:
				warned = false
			case redis.Message:
				alert()
			}
		}
		if refused(err) && !warned {
			warned = true
			log.Warn("a sentinel refuses its events, so a failover may be noticed a second later; its user needs +psubscribe and &*",
				zap.String("pool", n.target.Pool), zap.String("sentinel", address), zap.Error(err))
		}
		release()
		_ = conn.Close()
	}
}
