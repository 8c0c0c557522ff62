package topology

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// listenTimeout is how long a subscription may be silent before it is made anew.
const listenTimeout = time.Minute

// sentinelSource resolves master names. A server is used only while it says
// itself that it is a primary, or cannot be asked and nothing has replaced it.
type sentinelSource struct {
	pool               *routing.Pool
	sentinels, servers nodes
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

// A masterView is one sentinel's view of one master.
type masterView struct {
	epoch     int64
	primary   string
	promoted  string // the replica that a failover under way has chosen
	replicas  []string
	unsettled bool
}

func (s *sentinelSource) discover(ctx context.Context) (shards []routing.Shard, unsettled bool, err error) {
	count := len(s.pool.Servers)
	shards = make([]routing.Shard, count)
	unsettledAt, errs := make([]bool, count), make([]error, count)
	each(count, func(i int) {
		name, m := s.pool.Servers[i].Name, &s.masters[i]
		unsettledAt[i], errs[i] = s.update(ctx, name, m)
		shards[i] = routing.Shard{Name: name, Address: m.primary}
		for _, address := range m.replicas {
			if address != m.primary {
				shards[i].Replicas = append(shards[i].Replicas, routing.Replica{Address: address, State: routing.ReplicaUnfit})
			}
		}
	})
	return shards, slices.Contains(unsettledAt, true), errors.Join(errs...)
}

func (s *sentinelSource) snapshot() snapshot {
	masters := map[string]master{}
	for i, server := range s.pool.Servers {
		masters[server.Name] = s.masters[i]
	}
	return snapshot{masters: masters}
}

func (s *sentinelSource) update(ctx context.Context, name string, m *master) (unsettled bool, err error) {
	view, allAnswered, err := s.askAll(ctx, name)
	accepted := false
	switch {
	case err != nil:
		view.primary, view.replicas = m.primary, m.replicas
	case allAnswered && view.epoch < m.epoch: // they have all started afresh
		accepted = true
	case m.outdates(view) && s.stillCounts(ctx, m.named, view, allAnswered):
		view.primary, view.promoted = m.named, ""
	default:
		accepted = true
	}
	var confirmed bool
	m.primary, confirmed = s.confirm(ctx, view, m.primary)
	m.replicas = view.replicas
	if accepted {
		m.epoch, m.named = view.epoch, view.primary
		if m.early = view.promoted != "" && view.promoted == m.primary; m.early {
			m.named = view.promoted
		}
	}
	return err == nil && (view.unsettled || !confirmed), err
}

// outdates reports whether a view is older than one heard before, as that of a
// sentinel on the wrong side of a partition is.
func (m *master) outdates(view masterView) bool {
	return view.epoch < m.epoch || view.epoch == m.epoch && m.early && view.primary != m.named && view.promoted != m.named
}

// stillCounts reports whether the primary of a newer configuration still counts against
// an older view. One that is silent gives way only if every sentinel has answered.
func (s *sentinelSource) stillCounts(ctx context.Context, primary string, older masterView, allAnswered bool) bool {
	if older.primary == primary {
		return !allAnswered
	}
	fields, err := s.servers.info(ctx, primary)
	if err != nil {
		return !allAnswered
	}
	return fields["role"] == "master"
}

// askAll asks every sentinel, and accepts the newest configuration.
func (s *sentinelSource) askAll(ctx context.Context, name string) (newest masterView, allAnswered bool, err error) {
	views, errs := make([]masterView, len(s.pool.Sentinel)), make([]error, len(s.pool.Sentinel))
	each(len(views), func(i int) { views[i], errs[i] = s.ask(ctx, s.pool.Sentinel[i], name) })
	if !slices.Contains(errs, nil) {
		// One that answers, as with "No such master", says more than one that is down.
		return masterView{}, false, errs[max(0, slices.IndexFunc(errs, refused))]
	}
	views = slices.DeleteFunc(views, func(o masterView) bool { return o.primary == "" })
	newest = slices.MaxFunc(views, func(a, b masterView) int { return cmp.Compare(a.epoch, b.epoch) })
	for _, o := range views {
		if o.epoch == newest.epoch {
			newest.promoted, newest.unsettled = cmp.Or(newest.promoted, o.promoted), newest.unsettled || o.unsettled
		}
	}
	return newest, len(views) == len(errs), nil
}

func (s *sentinelSource) ask(ctx context.Context, sentinel, name string) (o masterView, err error) {
	reply, err := s.sentinels.ask(ctx, sentinel, "SENTINEL", "MASTER", name)
	if err != nil {
		return o, err
	}
	state := reply.Fields()
	o.epoch, o.unsettled = state["config-epoch"].Int(), state["flags"].Text() != "master"
	if o.unsettled || s.pool.ReplicaReads != nil {
		replicas, err := s.sentinels.ask(ctx, sentinel, "SENTINEL", "REPLICAS", name)
		if err != nil {
			return o, err
		}
		for _, item := range replicas.Items() {
			replica := item.Fields()
			address := addressIn(replica)
			if slices.Contains(strings.Split(replica["flags"].Text(), ","), "promoted") {
				o.promoted = address
			}
			if s.pool.ReplicaReads != nil {
				o.replicas = append(o.replicas, address)
			}
		}
		slices.Sort(o.replicas)
	}
	o.primary = addressIn(state)
	return o, nil
}

func addressIn(fields map[string]resp.Value) string {
	return net.JoinHostPort(fields["ip"].Text(), fields["port"].Text())
}

// confirm picks the primary. The chosen replica counts as soon as it has been
// promoted, which is up to a second before any sentinel announces the switch.
func (s *sentinelSource) confirm(ctx context.Context, view masterView, current string) (primary string, confirmed bool) {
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
		case err != nil && address == view.primary && address != current && !view.unsettled:
			return "", false // replaced, by a server that we cannot reach
		}
	}
	return current, false
}

// listen calls alert at each of a sentinel's events, until ctx ends.
func (n nodes) listen(ctx context.Context, address string, alert func(), log *zap.Logger) {
	warned := false
	for ; ctx.Err() == nil; wakeup.Sleep(ctx, idleInterval) {
		conn, err := n.client.Dial(ctx, n.target(address))
		if err != nil {
			continue
		}
		conn.Timeout = listenTimeout
		_ = conn.Subscribe(ctx, resp.AppendCommand(nil, "PSUBSCRIBE", "*"), func(event resp.Value) (more bool) {
			if err = event.Err(); err != nil {
				return false
			}
			if items := event.Items(); len(items) > 0 && items[0].Text() == "pmessage" {
				alert()
			}
			warned = false
			return true
		})
		conn.Close()
		if err != nil && !warned {
			warned = true
			log.Warn("a sentinel refuses its events, so a failover may be noticed a second later; its user needs +psubscribe and &*",
				zap.String("pool", n.pool), zap.String("sentinel", address), zap.Error(err))
		}
	}
}
