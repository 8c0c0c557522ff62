package counter

import (
	"crypto/rand"
	"fmt"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// A counter is split once it takes busyCount increments within busyTime, with no other
	// write between. Most never do, and so cost no more memory than before.
	busyCount = 32
	busyTime  = time.Second
	// fewestSeen of those must have come through the loop that splits it.
	fewestSeen = 4
	paceSlots  = 1024

	// minLife keeps whole a counter that is about to expire.
	minLife = 2 * time.Second
	// partSlack is how much longer a part lives than its counter.
	partSlack   = time.Minute
	maxSplits   = 64 // at once
	saltsPerWay = 64 // that are tried
)

// pace finds the busy counters.
type pace struct {
	slots []paceSlot // nil until the first
}

type paceSlot struct {
	hash, first uint64
	since       time.Duration
	seen        int64
}

// note takes an increment and its result, which also shows what other proxies have added.
// It reports whether the counter has just proved busy.
func (p *pace) note(key []byte, value uint64, step int64, now time.Duration) bool {
	if p.slots == nil {
		p.slots = make([]paceSlot, paceSlots)
	}
	hash := xxhash.Sum64(key)
	slot := &p.slots[hash%paceSlots]
	switch {
	case now-slot.since > busyTime || slot.hash != hash && slot.seen < 2:
		*slot = paceSlot{hash: hash, first: value, since: now}
	case slot.hash != hash:
		slot.seen-- // so the busier of two keeps the slot
		return false
	}
	slot.seen++
	if slot.seen < busyCount && (slot.seen < fewestSeen || step == 0 || int64(value-slot.first)/step < busyCount) {
		return false
	}
	*slot = paceSlot{}
	return true
}

func (p *pace) forget(key []byte) {
	if hash := xxhash.Sum64(key); p.slots != nil && p.slots[hash%paceSlots].hash == hash {
		p.slots[hash%paceSlots] = paceSlot{}
	}
}

// layoutOf changes when a counter should be split anew.
func layoutOf(pool *routing.Pool) string {
	var sum uint64
	for _, server := range pool.Servers {
		sum += xxhash.Sum64String(server.Name)
	}
	return fmt.Sprintf("%d-%x", pool.Counters.Ways, uint32(sum))
}

// newHead puts each part on another server. The key's owner has its reads, so it gets one
// only if there are no more servers than ways.
func (r *request) newHead() *head {
	h := &head{generation: rand.Text()[:generationSize], layout: r.layout}
	ways := min(r.pool.Counters.Ways, len(r.servers))
	taken := map[int]bool{r.op.Owner: ways < len(r.servers)}
	for n := 0; n < saltsPerWay*ways && len(h.salts) < ways; n++ {
		salt := strconv.Itoa(n)
		if at := r.pool.Place(partName(r.pool, r.key, h.generation, salt)); !taken[at] && r.servers[at].Available() {
			taken[at], h.salts = true, append(h.salts, salt)
		}
	}
	return h
}

// split tries to split the request's counter, in the background. See gate.go for the lock.
func (r *request) split() {
	if len(r.servers) < 2 || r.splitting[string(r.key)] || len(r.splitting) >= maxSplits {
		return
	}
	r.splitting[string(r.key)] = true
	began := r.env.Now()
	r.counters.Create(r.lockOf(r.key), []byte("1"), r.gateLife()).Run(r, func(lock store.Reply) {
		if lock.Outcome == store.Stored {
			r.splitIfAlone(began)
		} else {
			delete(r.splitting, string(r.key))
		}
	})
}

func (r *request) splitIfAlone(began time.Duration) {
	r.counters.Read(r.gateOf(r.key)).Run(r, func(gate store.Reply) {
		if inside, ok := r.counters.Parse(gate.Value); gate.Outcome != store.Absent && (!ok || inside != 0) {
			r.unlock(began)
			return
		}
		r.counters.Inspect(r.key).Run(r, func(key store.Reply) {
			number, ok := r.counters.Parse(key.Value)
			canFold := key.Token != 0 || r.pool.Protocol == protocol.Redis
			if key.Outcome == store.Found && ok && r.isRoomy(number) && key.MinLife() >= minLife && canFold {
				r.makeParts(key.TTL+min(partSlack, store.Forever-key.TTL), began)
			} else {
				r.unlock(began)
			}
		})
	})
}

// makeParts comes before the head, so a part that a head names and no server has is lost.
func (r *request) makeParts(life, began time.Duration) {
	h, site := r.newHead(), r.site()
	if len(h.salts) < 2 {
		r.unlock(began)
		return
	}
	parts, made := h.partNames(r.pool, r.key), 0
	giveUp := func() {
		r.unlock(began)
		site.remove(parts, func() {})
	}
	create := func(part []byte) store.Request { return r.counters.Create(part, r.counters.Format(origin), life) }
	hear := func(_ int, reply store.Reply) {
		if reply.Outcome == store.Stored {
			made++
		}
	}
	site.each(parts, create, hear, func(*store.Reply) {
		if made < len(parts) || r.env.Now()-began >= r.gateUse() {
			giveUp()
			return
		}
		// A swap would lose to the increments that keep coming.
		r.counters.Prepend(r.key, h.prefix()).Run(r, func(reply store.Reply) {
			switch reply.Outcome {
			case store.Stored:
				r.splits++
				r.unlock(began)
			case store.Conflict, store.Refused:
				giveUp()
			default: // it may yet arrive, so the lock is left to expire
				delete(r.splitting, string(r.key))
			}
		})
	})
}

// unlock does not touch a lock that may have expired, and now be another's.
func (r *request) unlock(began time.Duration) {
	if delete(r.splitting, string(r.key)); r.env.Now()-began < r.gateUse()+r.pool.Timeout {
		r.site().remove([][]byte{r.lockOf(r.key)}, func() {})
	}
}
