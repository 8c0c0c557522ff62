// Package stamp makes the cache servers witnesses of the fleet's plan.
//
// A proxy that has lost etcd cannot tell "etcd is down for all" from "the others
// have moved on". So each server carries a stamp with an epoch:
//
//   - A Verifier lets a proxy serve while more than half of its witnesses have
//     shown no later epoch than its own, within Period of being asked.
//   - Before the fleet goes on without a proxy, the leader's Stamper raises the
//     epoch on at least half of them, and sees it stay there for Period.
//
// The stamp also says which store an address leads to (Inspect). Beside it lies
// a summary of the plan, for a fleet that has lost its own (Summaries).
package stamp

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// Period is how long a witness's answer holds. Proxies of all releases must agree on it.
	Period = 2 * time.Second
	// pollInterval paces questions whose answers someone is waiting for.
	pollInterval = Period / 8
	// maxSwaps bounds the tries at a key that others keep changing.
	maxSwaps = 8
)

var (
	errContended  = errors.New("others keep changing the stamp, or the server gives no CAS tokens")
	errNotStamped = errors.New("the server has no stamp")
)

// A Store is one server. Its methods block, for about a second at most.
type Store interface {
	Get(key string) (Item, error)
	// Swap stores value if the key is still as old has it. With a ttl of 0 it stays.
	Swap(key string, old Item, value []byte, ttl time.Duration) (swapped bool, err error)
	Delete(key string) error
}

// An Item is a key as Get found it. Value is nil if the key was missing.
type Item struct {
	Value []byte
	CAS   uint64
}

// Servers are the stores that a process can reach.
type Servers map[routing.Location]Store

// A Stamp is what one fleet keeps on one server.
type Stamp struct {
	Epoch int64 `json:"epoch"`
	// Mark is new whenever Epoch is set, so the same one twice means no change between.
	Mark string `json:"mark"`
	// Pending marks a placeholder, which witnesses nothing.
	Pending bool `json:"pending,omitempty"`
	Owner
	// Heartbeat is from the last proxy on a routing file to have been here.
	Heartbeat Heartbeat `json:"beat,omitzero"`
}

// An Owner says whose data a server holds.
type Owner struct {
	// Token is the plan's.
	Token string `json:"token,omitempty"`
	// Server is the store's identity, and At where the fleet last had it in use.
	Server routing.ServerID `json:"server,omitempty"`
	At     routing.Location `json:"at,omitempty"`
	// Pool is one whose summary lies beside the stamp.
	Pool string `json:"pool,omitempty"`
}

func (s Stamp) exists() bool { return s.Mark != "" && !s.Pending }

func (s *Stamp) setEpoch(epoch int64) { s.Epoch, s.Mark = epoch, rand.Text()[:12] }

// A Fleet names the proxies that agree on a plan: an etcd prefix, or Files.
type Fleet string

// Files is the fleet of all proxies on routing files.
const Files Fleet = ""

func (f Fleet) key() string { return plan.StampKey(string(f)) }

func (f Fleet) read(store Store) (stamp Stamp, item Item, err error) {
	if item, err = store.Get(f.key()); json.Unmarshal(item.Value, &stamp) != nil {
		stamp = Stamp{}
	}
	return stamp, item, err
}

// update passes a server's stamp through edit, and returns it as it was and as it
// is. A stamp that is missing is put back with epoch, if the caller may serve.
//
// That takes a placeholder first, because a plain write could linger:
//
//	P, which may serve, sends epoch 1 ─▶ the leader raises to 2 and waits P out ─▶
//	the server is flushed ─▶ the write lands ─▶ P is confirmed again
//
// P is asked after it has seen the placeholder, and the raise or the flush removes that.
func (f Fleet) update(store Store, epoch int64, mayServe func() bool, edit func(*Stamp)) (before, after Stamp, err error) {
	for range maxSwaps {
		var item Item
		if before, item, err = f.read(store); err != nil {
			return before, after, err
		}
		switch after = before; {
		case before.exists():
			if edit(&after); after == before {
				return before, after, nil
			}
		case !mayServe():
			return before, after, errNotStamped
		default:
			after = Stamp{Pending: !before.Pending}
			if after.setEpoch(epoch); !after.Pending {
				edit(&after)
			}
		}
		value, _ := json.Marshal(after) // it holds nothing that JSON cannot express
		if swapped, err := store.Swap(f.key(), item, value, 0); err != nil || swapped && !after.Pending {
			return before, after, err
		}
	}
	return before, after, errContended
}

// maxAtOnce bounds the servers that askAll talks to side by side.
const maxAtOnce = 64

// askAll asks each server, and returns the answers of those that did not fail.
func askAll[Answer any](servers Servers, ask func(routing.Location, Store) (Answer, error)) map[routing.Location]Answer {
	answers, slots := map[routing.Location]Answer{}, make(chan struct{}, maxAtOnce)
	var mu sync.Mutex
	var asking sync.WaitGroup
	for at, store := range servers {
		slots <- struct{}{}
		asking.Go(func() {
			defer func() { <-slots }()
			if answer, err := ask(at, store); err == nil {
				mu.Lock()
				defer mu.Unlock()
				answers[at] = answer
			}
		})
	}
	asking.Wait()
	return answers
}

// among returns the servers that a map has a key for.
func among[Value any](servers Servers, listed map[routing.Location]Value) Servers {
	some := Servers{}
	for at := range listed {
		if store := servers[at]; store != nil {
			some[at] = store
		}
	}
	return some
}
