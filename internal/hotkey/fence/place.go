package fence

import (
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A layout says which server has each key's record under one plan. That is the one that
// decides the key's writes: its owner, its primary or its stand-in.
type layout struct {
	view  *plan.View
	pools map[*routing.Pool]*poolLayout // filled as needed
	// Once it has been replaced: when that was, and when the last of its loads is over.
	replaced, until instant
}

type poolLayout struct {
	service plan.Service
	stores  []routing.ServerID
	outages []*diversion // nil for a server in service
}

type diversion struct {
	pool       *routing.Pool
	standIns   *routing.StandIns // nil while the keys are refused
	generation string
}

// A spot tells the places of a record apart from plan to plan.
type spot struct {
	store      routing.ServerID
	generation string
}

func (l *layout) of(p *routing.Pool) *poolLayout {
	if known := l.pools[p]; known != nil {
		return known
	}
	current := l.view.Plan
	made := &poolLayout{service: current.Replication.Service(p), outages: make([]*diversion, len(p.Servers))}
	for i, server := range p.Servers {
		made.stores = append(made.stores, p.ServerID(i))
		outage := current.Outage(p.Name, server.Name)
		if outage == nil {
			continue
		}
		made.outages[i] = &diversion{}
		if choice := outage.Diversion; choice != nil && p.Failover != nil && choice.Document == current.Routing.Source().Digest {
			chooser := l.view.Table.Pool(outage.Pool)
			made.outages[i] = &diversion{chooser.Failover.Pool, chooser.StandIns(choice.Skip), choice.Generation}
		}
	}
	l.pools[p] = made
	return made
}

// locate returns a nil Pool if no server takes the key's requests.
func (l *layout) locate(p *routing.Pool, owner int, key []byte) (routing.Place, spot) {
	at, generation := routing.Place{Pool: p, Server: owner}, ""
	switch d := l.of(p).outages[owner]; {
	case p.Replication != nil:
		at.Server = l.of(p).service.Primary(p.Holders(nil, key))
	case d != nil && d.standIns == nil:
		at.Server = -1
	case d != nil:
		at, generation = routing.Place{Pool: d.pool, Server: d.standIns.Place(key)}, d.generation+":"+strconv.Itoa(p.Number) // databases share a stand-in
	}
	if at.Server < 0 {
		return routing.Place{}, spot{}
	}
	return at, spot{l.of(at.Pool).stores[at.Server], generation}
}

// lag allows for proxies that take up a plan later than this one.
const lag = 250 * time.Millisecond

// lostUntil returns when a key's loads under this layout are over, if they were noted
// at another spot than the present one.
func (l *layout) lostUntil(home string, key []byte, present spot) instant {
	p := l.view.Table.Pool(home)
	if p == nil {
		return 0
	}
	p = p.Route(key)
	if _, then := l.locate(p, p.Place(key), key); p.Stampede.Fence == 0 || then == present {
		return 0
	}
	return l.replaced.add(p.Stampede.Fence + lag)
}

// samePlaces reports whether two plans are sure to keep every record at the same spot.
func samePlaces(a, b *plan.View) bool {
	return a.Table == b.Table && a.Plan.Routing.Revision == b.Plan.Routing.Revision &&
		slices.Equal(a.Plan.Replication.Absences, b.Plan.Replication.Absences) &&
		slices.EqualFunc(a.Plan.Outages, b.Plan.Outages, func(x, y plan.Outage) bool {
			return x.ID == y.ID && (x.Diversion == nil) == (y.Diversion == nil) && (x.Diversion == nil || x.Diversion.Generation == y.Diversion.Generation)
		})
}

// record reports false if no server takes the key's requests, or it is no client's.
// A key in a namespace has one record for all its versions.
func (f *fence) record(op *stage.Op, key []byte) (record, bool) {
	at, here := f.layout.locate(op.Pool, op.Pool.Place(key), key)
	if at.Pool == nil || protocol.HoldsVersion(key) || protocol.ServesCounter(key) {
		return record{}, false
	}
	base, version := protocol.CutVersion(key)
	digest := sha256.Sum256(base)
	r := record{fence: f, server: f.servers[at.Pool][at.Server], name: protocol.ReservedPrefix + "fence:" + hex.EncodeToString(digest[:16]) + here.generation}
	if version != nil {
		r.version = xxhash.Sum64(version)
	}
	if here.generation == "" { // a pool with an outage cannot be flushed
		r.host, r.cell = f.host(at.Server), digest[16]
	}
	if at.Pool.IsCluster() { // so that it is on the key's node, and moves with it
		r.name += tagOf(placement.Slot(key))
	}
	if at.Pool.Replication != nil {
		r.server = store.Impatient{Sender: r.server}
	}
	for _, earlier := range f.earlier {
		if f.now() < earlier.until {
			r.lost = max(r.lost, earlier.lostUntil(op.Home.Name, key, here))
		}
	}
	return r, true
}

func tagOf(slot int) string { return "{" + strconv.Itoa(int(slotTags()[slot])) + "}" }

// slotTags has, for each slot of a Redis Cluster, a number that hashes to it.
var slotTags = sync.OnceValue(func() *[placement.SlotCount]uint32 {
	var tags [placement.SlotCount]uint32
	var text []byte
	for n, left := uint32(1), len(tags); left > 0; n++ {
		text = strconv.AppendUint(text[:0], uint64(n), 10)
		if tag := &tags[placement.Slot(text)]; *tag == 0 {
			*tag = n
			left--
		}
	}
	return &tags
})
