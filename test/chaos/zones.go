package chaos

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// In a replicated run, each zone has a proxy and a member of etcd, of its own
// number, and two servers.
const zoneCount = proxyCount

func zoneName(zone int) string { return fmt.Sprint("z", zone) }
func zoneOf(server int) int    { return server % zoneCount }

func serversOf(zone int) (inside, outside []int) {
	for i := range serverCount {
		if zoneOf(i) == zone {
			inside = append(inside, i)
		} else {
			outside = append(outside, i)
		}
	}
	return inside, outside
}

// replicatedDocument leaves every setting at its default. It pins a key, since none
// turns hot under so small a load.
func (l *layout) replicatedDocument() string {
	text := fmt.Sprintf(`pools:
  %s:
    protocol: memcached
    placement: %s
    replication: {factor: %d}
    hot_keys: {pinned: [%q]}
    servers:
`, homePool, l.placement, l.factor, l.pinned)
	for _, m := range l.listed() {
		text += fmt.Sprintf("      - {%s, zone: %s}\n", m.fields(), zoneName(zoneOf(m.server)))
	}
	return text
}

func factorEdits() []kind {
	change := onLayout("change the factor", func(s *schedule) { s.layout.factor = 2 + s.random.IntN(2) })
	return []kind{change, change, onLayout("turn replication off", func(s *schedule) {
		s.undo = new(s.layout)
		s.layout.factor = 1
	})}
}

// zoneServers is in the name of each fault that leaves every proxy the servers of two zones.
const zoneServers = "a zone's servers"

var killZoneServers = onZone("restart a zone's servers empty", onEachServer(killServer), onEachServer(restartServer))

func zoneKinds() []kind {
	all := []kind{
		killZoneServers, killZoneServers,
		onZone("pause a zone's servers", onEachServer(pauseServer), onEachServer(resumeServer)),
		withProxyAndEtcd(onZone("kill a whole zone",
			func(r *rig, zone int) {
				onEachServer(killServer)(r, zone)
				r.proxies[zone].Kill()
				r.etcd[zone].Kill()
			},
			func(r *rig, zone int) {
				onEachServer(restartServer)(r, zone)
				r.etcd[zone].Restart()
				restartProxy(r, zone)
			})),
	}
	for _, sever := range severances {
		all = append(all,
			onZoneLinks("cut a zone's servers off from every proxy", sever, fromOwnProxy, fromOtherProxies),
			onZoneLinks("cut a zone's servers off from their own proxy", sever, fromOwnProxy),
			onZoneLinks("cut a zone's servers off from the other zones' proxies", sever, fromOtherProxies),
			onZoneLinks("cut a zone's proxy off from the other zones' servers", sever, toOtherZones),
			onZoneLinks("split a zone from the others and from etcd", sever, fromOtherProxies, toOtherZones,
				func(r *rig, zone int) []*testbed.Relay { return r.etcdLinks[zone] }))
	}
	return all
}

// onZone strikes one that has a server in the pool.
func onZone(name string, inject, heal func(r *rig, zone int)) kind {
	return func(s *schedule) fault {
		zone := zoneOf(s.member().server)
		f := fault{name: name, target: zoneName(zone), inject: func(r *rig) { inject(r, zone) }, heal: func(r *rig) { heal(r, zone) }}
		inside, _ := serversOf(zone)
		each(inside, func(i int) { f.parts = append(f.parts, serverName(i)) })
		return f
	}
}

func withProxyAndEtcd(k kind) kind {
	return func(s *schedule) fault {
		f := k(s)
		for zone := range zoneCount {
			if zoneName(zone) == f.target {
				f.parts = append(f.parts, proxyName(zone), etcdName)
			}
		}
		return f
	}
}

func onEachServer(act func(r *rig, server int)) func(*rig, int) {
	return func(r *rig, zone int) {
		inside, _ := serversOf(zone)
		each(inside, func(i int) { act(r, i) })
	}
}

// A border picks some of the links in or around a zone.
type border func(r *rig, zone int) []*testbed.Relay

func fromOwnProxy(r *rig, zone int) []*testbed.Relay {
	inside, _ := serversOf(zone)
	return toSomeServers(r, zone, inside)
}

func fromOtherProxies(r *rig, zone int) (links []*testbed.Relay) {
	inside, _ := serversOf(zone)
	for proxy := range proxyCount {
		if proxy != zone {
			links = slices.Concat(links, toSomeServers(r, proxy, inside))
		}
	}
	return links
}

func toOtherZones(r *rig, zone int) []*testbed.Relay {
	_, outside := serversOf(zone)
	return toSomeServers(r, zone, outside)
}

func onZoneLinks(name string, sever func(*testbed.Relay), borders ...border) kind {
	onEach := func(act func(*testbed.Relay)) func(*rig, int) {
		return func(r *rig, zone int) { each(borders, func(links border) { each(links(r, zone), act) }) }
	}
	return onZone(name, onEach(sever), onEach((*testbed.Relay).Heal))
}
