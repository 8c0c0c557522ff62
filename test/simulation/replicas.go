package simulation

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/replica"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A hardship is what a replicated pool goes through, and so what it still promises.
// None excuses a stale value, a lost update or a placeholder that a client meets.
type hardship int

const (
	// evictions has followers drop keys. No request fails, and no read misses.
	evictions hardship = iota
	// oneZone has faults strike the servers of one zone. No read fails or misses.
	oneZone
	// anything has both, anywhere. Any read may fail or miss.
	anything
)

var zones = []string{"a", "b", "c"}

// replication is what a run knows of its replicated pool.
type replication struct {
	hardship
	victim  string        // the zone, for oneZone
	first   *routing.Pool // in the first document
	agents  []move        // go on while the fleet heals
	runs    map[*server]*serverRun
	reports map[*proxy]plan.ReplicaReport // on their way to etcd
	ledger
}

// replicaSabotage takes out steps that the simulation models.
type replicaSabotage struct {
	hidesRestarts, flushesOnce bool
}

func replicaScenario(h hardship, edits bool) *scenario {
	s := &scenario{
		features: func(p *proxy) []stage.Feature {
			return []stage.Feature{movers(p), replica.NewLoop(zones[p.world.joined%len(zones)], alerts{p})}
		},
		setUp:      func(w *world) { w.setUpReplicas(h) },
		steps:      5000,
		ttls:       []time.Duration{0, longTTL, shortTTL},
		briskClock: true,
		extraKeys:  []string{listKey},
		moves:      slices.Clone(replicaAgents),
		clients:    replicaClients,
		serve:      serveAsRun,
		onAnswer:   judgeAnswer,
		finish:     healReplicas,
	}
	if h != oneZone {
		s.moves = append(s.moves, move{weight: 2, play: evictReplica, optional: h == anything})
	}
	if h != evictions {
		s.moves = append(s.moves, replicaFaults...)
	}
	if edits {
		s.moves = slices.Concat(s.moves, sweepMoves, []move{{weight: 1, play: editReplicas}}, reshardEdits[1:])
	}
	return s
}

func (w *world) setUpReplicas(h hardship) {
	w.replication = replication{
		hardship: h, victim: w.anyOf(zones), agents: append(slices.Clone(replicaAgents), move{play: timeOutHeld}),
		runs: map[*server]*serverRun{}, reports: map[*proxy]plan.ReplicaReport{}, ledger: newLedger(w.oneIn(4)),
	}
	for _, s := range w.servers {
		w.replication.runs[s] = &serverRun{}
		w.beginRun(s)
	}
	w.store.zones = slices.Concat(zones, zones)
	w.store.weights = [][]int{{1, 1, 1, 0, 0}, {1, 1, 1, 1, 1}, {1, 1, 0, 1, 1}}[w.random.IntN(3)]
	w.setFactor(2 + w.random.IntN(2))
	w.replication.first = w.store.document.Table.Pool(poolName)
	for _, s := range w.servers {
		w.preload(s)
	}
	if h == anything {
		for _, key := range keys {
			w.record(history.Op{Kind: history.Loss, Key: key, End: history.Never})
		}
	}
}

// preload gives a server the keys that it has before the run begins.
func (w *world) preload(s *server) {
	pool := w.replication.first
	for _, item := range [][2]string{{counterKey, "0"}, {listKey, "."}} {
		for _, i := range pool.Holders(nil, []byte(item[0])) {
			if w.listed(pool, i) == s {
				s.do(w.write(item[0], item[1], 0), protocol.Single)
			}
		}
	}
}

func (w *world) setFactor(factor int) {
	main := testbed.Pool{Name: poolName, Protocol: string(w.protocol), Servers: w.addrs()}
	w.edit(main.With("placement: rendezvous", "strays: delete", fmt.Sprintf("replication: {factor: %d}", factor)))
}

func (w *world) listed(pool *routing.Pool, index int) *server {
	return w.serverAt(pool.Servers[index].Address)
}

func (w *world) zoneOf(s *server) string { return w.store.zones[slices.Index(w.servers, s)] }

// editReplicas changes the factor, and perhaps adds or removes a server. For oneZone
// every key stays in two zones.
func editReplicas(w *world) bool {
	view := w.store.newest()
	if view == nil || !w.oneIn(3) || !view.Plan.Handled(w.store.document.Document) && !w.oneIn(15) {
		return false
	}
	weights, factor := slices.Clone(w.store.weights), []int{1, 2, 2, 3, 3}[w.random.IntN(5)]
	weights[w.random.IntN(len(weights))] = w.random.IntN(2)
	servers, used := 0, map[string]bool{}
	for i, weight := range weights {
		if weight > 0 {
			servers, used[w.store.zones[i]] = servers+1, true
		}
	}
	if servers < factor || len(used) < 2 || factor == 1 && w.replication.hardship == oneZone {
		return false
	}
	w.store.weights = weights
	w.setFactor(factor)
	return true
}

func describeReplicas(p *plan.Plan) (text string) {
	r := &p.Replication
	for _, a := range r.Absences {
		text += fmt.Sprintf(" [%s %s]", a.Store, a.State)
	}
	if r.Monitor != "" {
		text += fmt.Sprintf(" [revision %d, monitor %s, sweep %q, unsynced %v, %d processes]", p.Routing.Revision, r.Monitor, r.Sweep, r.Unsynced, len(r.Processes))
	}
	return text
}

func (w *world) replicasAtRest() bool {
	view := w.store.newest()
	r := &view.Plan.Replication
	for _, pool := range view.Table.ReplicatedPools() {
		for i := range pool.Servers {
			if r.Processes[pool.ServerID(i)] != w.processOf(w.listed(pool, i)) {
				return false
			}
		}
	}
	return len(r.Absences)+len(r.Unsynced) == 0
}

// healReplicas ends all faults, and then compares each key's servers.
func healReplicas(w *world) error {
	if err := heal(w); err != nil || !w.settle() {
		return err
	}
	pool := w.store.newest().Table.Pool(poolName)
	for _, key := range slices.Concat(storedKeys, w.extraKeys) {
		if !w.replication.agreed(key) || w.replication.hardship == anything {
			continue
		}
		w.seen["compared key"]++
		holders := pool.Holders(nil, []byte(key))
		want, life := w.listed(pool, holders[0]).item(key)
		for _, i := range holders[1:] {
			// Each copy is a second shorter, and the real clock runs meanwhile.
			got, ttl := w.listed(pool, i).item(key)
			if (got != want || (ttl-life).Abs() > shortTTL/2) && (got != "" || w.replication.hardship != evictions) {
				w.breach(&history.Op{Key: key}, "at rest %s has %q for %v, and its primary %q for %v", pool.Servers[i].Name, got, ttl, want, life)
			}
		}
	}
	return nil
}

// item gives a key's flags and value, and its TTL. It takes a placeholder for nothing.
func (s *server) item(key string) (content string, ttl time.Duration) {
	words := strings.Fields(string(s.do("mg "+key+" t f v u\r\n", protocol.Meta)))
	if words[0] == "EN" || words[1] == "0" {
		return "", 0
	}
	return strings.Join(words[3:], " "), time.Duration(must(strconv.Atoi(words[2][1:]))) * time.Second
}
