package fence

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A write is one op that changes keys.
//
//	tell each key's ledger ─▶ wait for others' passes ─▶ run ─▶ give its own back ─▶ answer
type write struct {
	*fence
	op      *stage.Op
	done    stage.Done
	keys    []*written
	byName  map[string]*written // nil if there is one
	id      uint64              // of its passes
	since   time.Duration
	told    bool // the first step is over
	pending int
	failure *pool.Error
}

// written is one key of a write.
type written struct {
	store.Change // the last that fills it, if any does
	record       record
	missed       load // the last that this client began
	altered      bool // something else in the write changes it

	dropped bool
	pass    uint64 // its own, or zero
	ahead   []pass // those that it must wait for
}

// A releaser is a stage that has readers wait for a key to be set.
type releaser interface {
	Release(op *stage.Op, key []byte)
}

func (f *fence) write(op *stage.Op, done stage.Done) {
	w := &write{fence: f, op: op, done: done, id: f.loop.newID(), since: f.env.Now()}
	if len(op.Keys) > 1 {
		w.byName = map[string]*written{}
	}
	for _, change := range f.dialect.Changes(f.env, op) {
		if change.Effect != protocol.Keeps {
			w.add(change)
		}
	}
	w.each(func(*written) bool { return true }, w.tell, w.await)
}

func (w *write) add(change store.Change) {
	if k := w.find(change.Key); k != nil {
		// A set that an add follows must still leave the key absent, if it is dropped.
		if k.altered = true; change.Effect == protocol.Stores || k.Effect == protocol.Alters {
			k.Change = change
		}
	} else if r, served := w.record(w.op, change.Key); served {
		k = &written{Change: change, record: r, missed: w.loop.loaders.find(r.loader(w.op))}
		if w.keys = append(w.keys, k); w.byName != nil {
			w.byName[string(k.Key)] = k
		}
	}
}

func (w *write) find(key []byte) *written {
	if w.byName == nil && len(w.keys) > 0 {
		return w.keys[0]
	}
	return w.byName[string(key)]
}

// each edits the ledgers of the chosen keys, and then goes on to next.
func (w *write) each(chosen func(*written) bool, apply func(*written, *ledger, instant), next func()) {
	w.pending = 1
	step := func(err *pool.Error) {
		w.failure = cmp.Or(w.failure, err)
		if w.pending--; w.pending == 0 {
			next()
		}
	}
	for _, k := range w.keys {
		if chosen(k) {
			w.pending++
			k.record.edit(edit{func(l *ledger, now instant) { apply(k, l, now) }, step, k.Effect.Fills() && !w.told})
		}
	}
	step(nil)
}

func (w *write) tell(k *written, l *ledger, now instant) {
	k.dropped, k.pass, k.ahead = false, 0, nil
	if k.altered || !k.Effect.Fills() || k.Effect == protocol.Stores && len(l.passes) >= maxPasses {
		l.write(now)
	}
	if k.Effect.Fills() && l.end <= now && now < k.missed.end { // the server has lost the record
		l.doubt(k.missed.end)
	}
	if k.Effect.Fills() && now < l.end {
		l.under(k.record.version, now)
		kept := l.set(now, w.length, fill{xxhash.Sum64(k.Value), k.Effect == protocol.Adds, now < k.missed.end && k.missed.era != l.era})
		k.dropped = !kept || len(l.passes) >= maxPasses
		if !k.dropped && k.altered {
			k.ahead = slices.Clone(l.passes)
		}
		if !k.dropped {
			k.pass = w.id
			l.passes = append(l.passes, pass{k.pass, now.add(2 * w.pool.Timeout)})
			return
		}
	}
	if k.Effect != protocol.Adds || k.altered {
		k.ahead = slices.Clone(l.passes)
	}
}

func (k *written) holds() bool { return k.pass != 0 }
func (k *written) waits() bool { return len(k.ahead) > 0 }

func (w *write) await() {
	w.told = true
	waits, holds := slices.ContainsFunc(w.keys, (*written).waits), slices.ContainsFunc(w.keys, (*written).holds)
	switch {
	case w.failure != nil:
		w.fail()
	// Two that each held a pass could wait for each other, and an old pass may soon expire.
	case holds && (waits || w.env.Now()-w.since > w.pool.Timeout):
		w.withdraw(w.await)
	case waits:
		w.env.After(min(max((w.env.Now()-w.since)/4, minPause), maxPause), func() {
			w.each((*written).waits, func(k *written, l *ledger, _ instant) {
				k.ahead = slices.DeleteFunc(k.ahead, func(p pass) bool { return !slices.Contains(l.passes, p) })
			}, w.await)
		})
	default:
		w.run()
	}
}

// withdraw drops the sets that were let through.
func (w *write) withdraw(next func()) {
	w.each((*written).holds, func(k *written, l *ledger, now instant) {
		if l.surrender(k.pass); k.Effect == protocol.Stores || k.altered {
			l.write(now)
			k.ahead = slices.Clone(l.passes)
		}
	}, func() {
		for _, k := range w.keys {
			k.dropped, k.pass = k.dropped || k.holds(), 0
		}
		next()
	})
}

// fail sends no write but a delete, and that only to a server that answers. Its client
// hears of the failure either way, since a stale set may yet follow.
func (w *write) fail() {
	cause := w.failure
	w.withdraw(func() {
		if !w.op.Command.Is(protocol.Delete) || cause.MayHaveRun() {
			w.done(stage.Result{Err: cause})
			return
		}
		w.next.Handle(w.op, func(result stage.Result) {
			if result.Err == nil {
				result = tookEffect(cause)
			}
			w.done(result)
		})
	})
}

func tookEffect(cause *pool.Error) stage.Result {
	what, _, _ := strings.Cut(cause.Message, ";") // the rest is about the record
	return stage.Result{Err: &pool.Error{Failure: pool.Disconnected, Message: what + "; the request may have taken effect"}}
}

func (w *write) run() {
	dropped := false
	for _, k := range w.keys {
		if k.Effect.Fills() {
			w.loop.loaders.remove(k.record.loader(w.op))
		}
		if !k.dropped {
			continue
		}
		dropped = true
		w.counters.dropped++
		if lease, ok := w.next.(releaser); ok && k.Effect == protocol.Adds {
			lease.Release(w.op, k.Key)
		}
	}
	if !dropped {
		w.next.Handle(w.op, w.ran)
		return
	}
	w.dialect.Withhold(store.Chain{Env: w.env, Next: w.next, Op: w.op}, func(key []byte) bool {
		k := w.find(key)
		return k != nil && k.dropped
	}, w.ran)
}

// ran gives the passes back. One whose set may still be on its way is left to expire.
func (w *write) ran(result stage.Result) {
	if !slices.ContainsFunc(w.keys, (*written).holds) || result.Err != nil && result.Err.MayHaveRun() {
		w.done(result)
		return
	}
	result.Reply = bytes.Clone(result.Reply)
	var void map[*written]bool
	w.each((*written).holds, func(k *written, l *ledger, _ instant) {
		if !l.surrender(k.pass) && k.Effect == protocol.Stores && result.Err == nil && !result.Failed {
			if void == nil {
				void = map[*written]bool{}
			}
			void[k] = true
		}
	}, func() { w.undo(void, result) })
}

// undo deletes what was stored under a pass that had expired or been lost, since a write
// may have gone ahead without waiting for it.
func (w *write) undo(void map[*written]bool, result stage.Result) {
	if len(void) == 0 {
		w.done(result)
		return
	}
	pending := len(void)
	for k := range void {
		w.counters.dropped++
		w.dialect.Purge([]string{string(k.Key)})[0].Run(store.Chain{Env: w.env, Next: w.next, Op: w.op}, func(store.Reply) {
			if pending--; pending == 0 {
				w.done(result)
			}
		})
	}
}
