package fence

import (
	"bytes"
	"cmp"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

const (
	// maxWaiting bounds one loop's readers that wait for a load. Others get their miss.
	maxWaiting = 16384

	minPause = time.Millisecond
	maxPause = 25 * time.Millisecond
)

// Missed implements stage.MissWatcher. It notes the loads that a result will start, and
// then hands that on.
func (f *fence) Missed(op *stage.Op, result stage.Result, done stage.Done) {
	// One that asks for several keys may be loading some, which others wait for.
	f.note(op, result, len(op.Keys) == 1 && op.Prelude == 0 && !op.Command.Is(protocol.Write), done)
}

func (f *fence) note(op *stage.Op, result stage.Result, mayWait bool, done stage.Done) {
	var keys [][]byte
	if result.Err == nil && !result.Failed {
		keys = f.dialect.Missed(f.env, op, result.Reply)
	}
	if len(keys) == 0 {
		done(result)
		return
	}
	result.Reply = bytes.Clone(result.Reply)
	m := &miss{fence: f, op: op, result: result, done: done, pending: len(keys), since: f.env.Now(), seen: f.now()}
	m.mayWait = mayWait && !store.IsPersonal(result)
	for _, key := range keys {
		if r, served := f.record(op, key); served {
			m.ask(r)
		} else {
			m.noted(nil)
		}
	}
}

// A miss is a reply that waits for its loads to be noted.
type miss struct {
	*fence
	op      *stage.Op
	result  stage.Result
	done    stage.Done
	pending int
	failure *pool.Error

	since           time.Duration
	seen            instant // the same, on the fleet's clocks
	mayWait, waited bool
}

func (m *miss) ask(r record) {
	var filled, crowded bool
	var opened load
	me, era := r.loader(m.op), m.loop.newID()
	// A loader would hold up its own set, and a waiting reader the next plan's barrier.
	patient := m.mayWait && m.loop.loaders.find(me).end <= m.now() && m.loop.waiting < maxWaiting && m.loop.layout == m.layout
	r.markBusy()
	r.edit(edit{apply: func(l *ledger, now instant) {
		l.under(r.version, now)
		l.absent(m.seen, now)
		waited := m.env.Now() - m.since
		landing := l.current && len(l.passes) > 0 && patient && waited < m.patience() // a read now could still miss
		filled = m.waited && l.current && !landing
		crowded = landing || !filled && patient && l.crowded(now, waited, m.patience())
		if !filled && !crowded {
			l.miss(now, m.length)
			l.era = cmp.Or(l.era, era)
			opened = load{l.era, now.add(m.length)}
		}
	}, done: func(err *pool.Error) {
		switch {
		case err != nil:
			m.noted(err)
		case filled:
			m.readAgain()
		case crowded:
			m.pause(r)
		default:
			m.counters.loads++
			m.loop.loaders.add(me, opened)
			m.noted(nil)
		}
	}})
}

// patience is none where a lease already has readers wait.
func (f *fence) patience() time.Duration {
	if f.pool.Stampede.Lease > 0 {
		return 0
	}
	return patience(f.length)
}

func (m *miss) pause(r record) {
	if !m.waited {
		m.waited = true
		m.counters.waits++
	}
	m.loop.waiting++
	m.env.After(min(max((m.env.Now()-m.since)/4, minPause), maxPause), func() {
		m.loop.waiting--
		m.ask(r)
	})
}

func (m *miss) readAgain() {
	m.next.Handle(m.op, func(result stage.Result) { m.note(m.op, result, false, m.done) })
}

func (m *miss) noted(err *pool.Error) {
	m.failure = cmp.Or(m.failure, err)
	switch m.pending--; {
	case m.pending > 0:
	case m.failure == nil:
		m.done(m.result)
	case m.op.Command.Is(protocol.Write):
		m.done(tookEffect(m.failure))
	default:
		m.done(stage.Result{Err: m.failure})
	}
}
