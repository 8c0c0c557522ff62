package simulation

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/history"
)

// listKey is only ever appended to. In a replicated pool, incr and cas both add one to counterKey.
const listKey = "l"

var replicaClients = []move{
	{weight: 10, play: startRead},
	{weight: 1, play: timeOutHeld},
	{weight: 3, play: startWrite},
	{weight: 3, play: startDelete, optional: true},
	{weight: 2, play: startAdd, optional: true},
	{weight: 1, play: startTouch, optional: true},
	{weight: 2, play: startIncr, optional: true},
	{weight: 4, play: startGets},
	{weight: 4, play: startCas},
	{weight: 1, play: startAppend, optional: true},
	{weight: 2, play: readList},
	{weight: 1, play: startFlush},
}

// A ledger has what clients were told that the history cannot express.
type ledger struct {
	tickets  []ticket
	appended []string

	mayFlush, flushed bool

	// A write that fails, comes late or meets a flush may reach only some of its servers.
	// The next one that changes the key makes them agree again.
	failedAt, changedAt map[string]time.Duration
	lateAt              time.Duration
}

// A ticket is what a gets of the counter gave.
type ticket struct {
	count int
	token string
}

func newLedger(mayFlush bool) ledger {
	return ledger{mayFlush: mayFlush, failedAt: map[string]time.Duration{}, changedAt: map[string]time.Duration{}}
}

func (l *ledger) agreed(key string) bool { return l.changedAt[key] >= max(l.failedAt[key], l.lateAt) }

func judgeAnswer(w *world, r *request) {
	l := &w.replication
	switch {
	case r.held:
	case r.Kind == history.Read:
		if r.Failed && r.result != nil && l.hardship != anything {
			w.breach(r.Op, "a read failed (%v)", r.result.Err)
		}
	case r.result != nil && r.result.Err != nil && !r.result.Err.MayHaveRun():
		w.forget(r.Op)
	case r.Failed:
		l.failedAt[r.Key] = w.now
	case !slices.Contains([]string{"NOT_STORED\r\n", "NOT_FOUND\r\n", "EXISTS\r\n"}, string(r.result.Reply)):
		l.changedAt[r.Key] = max(l.changedAt[r.Key], r.Start)
	}
}

// forget is for a write that must never take effect.
func (w *world) forget(op *history.Op) {
	w.ops = slices.DeleteFunc(w.ops, func(other *history.Op) bool { return other == op })
}

// ask starts a request that the history does not get.
func (w *world) ask(kind history.Kind, key, wire string, heard func(op *history.Op, reply string)) bool {
	r := w.newRequest(&history.Op{Kind: kind, Key: key}, wire)
	if r != nil {
		r.heard = func(reply []byte) { heard(r.Op, string(reply)) }
		r.begin()
	}
	return r != nil
}

// missing reports whether a reply says that the counter or the list is gone, which needs an excuse.
func (w *world) missing(op *history.Op, reply string) bool {
	gone := reply == "END\r\n" || strings.HasPrefix(reply, "NOT_")
	if gone && !w.replication.flushed && w.replication.hardship != anything {
		w.breach(op, "a key was lost")
	}
	return gone
}

// startAdd counts one that stores as a miss too.
func startAdd(w *world) bool {
	w.values++
	key := w.mostly(keys, w.keyHabit)
	value := fmt.Sprint(key, w.values)
	r := w.newRequest(&history.Op{Kind: history.Write, Key: key, Value: value}, "add"+strings.TrimPrefix(w.write(key, value, 0), "set"))
	if r == nil {
		return false
	}
	r.heard = func(reply []byte) {
		if string(reply) == "STORED\r\n" {
			w.record(history.Op{Kind: history.Read, Key: key, Start: r.Start, End: w.now, Via: "an add"})
		} else {
			w.forget(r.Op)
		}
	}
	w.ops = append(w.ops, r.Op)
	r.begin()
	return true
}

func startTouch(w *world) bool {
	key, ttl := w.mostly(keys, w.keyHabit), w.ttls[w.random.IntN(len(w.ttls))]
	return w.ask(history.Write, key, fmt.Sprintf("touch %s %d\r\n", key, int(ttl.Seconds())), func(*history.Op, string) {})
}

// count takes the number that an update gave the counter, which was at least before when that began.
func (w *world) count(op *history.Op, n, before int) {
	c := &w.counter
	if n <= before || c.answered[n] {
		w.breach(op, "a lost update: the counter went to %d after %d", n, c.highest)
	}
	c.highest, c.answered[n] = max(c.highest, n), true
}

func startIncr(w *world) bool {
	before := w.counter.highest
	return w.ask(history.Write, counterKey, "incr "+counterKey+" 1\r\n", func(op *history.Op, reply string) {
		if !w.missing(op, reply) {
			w.seen["checked increment"]++
			w.count(op, must(strconv.Atoi(strings.TrimSpace(reply))), before)
		}
	})
}

func startGets(w *world) bool {
	before := w.counter.highest
	return w.ask(history.Read, counterKey, "gets "+counterKey+"\r\n", func(op *history.Op, reply string) {
		if w.missing(op, reply) {
			return
		}
		words := strings.Fields(reply)
		n, err := strconv.Atoi(words[5])
		if err != nil || n < before {
			w.breach(op, "the counter read %q after %d", reply, before)
		}
		w.replication.tickets = append(w.replication.tickets, ticket{n, words[4]})
	})
}

// startCas goes through any proxy, with the newest token or one of any age.
func startCas(w *world) bool {
	tickets, before := w.replication.tickets, w.counter.highest
	t, ok := pick(w, tickets, nil)
	if !ok {
		return false
	} else if w.oneIn(2) {
		t = tickets[len(tickets)-1]
	}
	value := strconv.Itoa(t.count + 1)
	return w.ask(history.Write, counterKey, fmt.Sprintf("cas %s 7 0 %d %s\r\n%s\r\n", counterKey, len(value), t.token, value), func(op *history.Op, reply string) {
		if !w.missing(op, reply) && reply == "STORED\r\n" {
			w.seen["cas that stored"]++
			w.count(op, t.count+1, before)
		}
	})
}

func startAppend(w *world) bool {
	w.values++
	entry := fmt.Sprint(w.values, ".")
	return w.ask(history.Write, listKey, fmt.Sprintf("append %s 0 0 %d\r\n%s\r\n", listKey, len(entry), entry), func(op *history.Op, reply string) {
		if !w.missing(op, reply) {
			w.replication.appended = append(w.replication.appended, entry)
		}
	})
}

func readList(w *world) bool {
	before := w.replication.appended
	return w.ask(history.Read, listKey, "get "+listKey+"\r\n", func(op *history.Op, reply string) {
		if w.missing(op, reply) {
			return
		}
		for _, entry := range before {
			if strings.Count(reply, "."+entry) != 1 {
				w.breach(op, "the list does not have %q once", entry)
			}
		}
	})
}

// startFlush models command.Flush.
func startFlush(w *world) bool {
	l := &w.replication
	p, ok := pick(w, w.proxies, func(p *proxy) bool {
		leaving := func(a plan.Absence) bool { return a.State == plan.Leaving }
		return p.started() && p.current().view.Plan.Reshard == nil && !slices.ContainsFunc(p.current().view.Plan.Replication.Absences, leaving)
	})
	if !ok || !l.mayFlush || !w.oneIn(3) {
		return false
	}
	e := p.current()
	pool := e.view.Table.Pool(poolName)
	var deletes []*history.Op
	for _, key := range keys { // failed, should the proxy die
		deletes = append(deletes, w.record(history.Op{Kind: history.Delete, Key: key, Start: w.now, End: w.now, Failed: true, Via: "a flush"}))
	}
	l.flushed = true
	for _, key := range slices.Concat(storedKeys, w.extraKeys) {
		l.failedAt[key] = history.Never
	}
	w.logf("%s is asked to flush", p.id)
	var round func(last bool)
	round = func(last bool) {
		pending, failure := 0, stage.Result{}.Err
		for i, state := range e.view.Plan.Replication.Service(pool).States {
			if !state.Written() {
				continue
			}
			pending++
			e.Server(pool, i).Send(stage.Client{}, []byte(w.wipe), protocol.Single, func(result stage.Result) {
				failure = cmp.Or(failure, result.Err)
				if pending--; pending > 0 || failure != nil {
					return
				} else if !last {
					round(true)
					return
				}
				w.seen["flush"]++
				w.logf("%s has flushed", p.id)
				for _, op := range deletes {
					op.End, op.Failed = w.now, false
				}
			})
		}
	}
	round(w.replicas.flushesOnce)
	return true
}
