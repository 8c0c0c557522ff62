package chaos

import (
	"cmp"
	"slices"
	"sort"

	"github.com/cacheproxy/cacheproxy/test/history"
)

// As in BullMQ, these scripts declare only a prefix, and build their keys from it.
const (
	addJob = `redis.call('SET', KEYS[1] .. 'job:' .. ARGV[1], ARGV[2])
redis.call('RPUSH', KEYS[1] .. 'waiting', ARGV[1])
return redis.status_reply('OK')`

	takeJob = `local job = redis.call('LPOP', KEYS[1] .. 'waiting')
if not job then return false end
local data = redis.call('GET', KEYS[1] .. 'job:' .. job)
redis.call('DEL', KEYS[1] .. 'job:' .. job)
return job .. '=' .. (data or '')`
)

func dataOf(job string) string { return "data of " + job }

// checkQueue wants every acknowledged job to run once, with its data. Running twice has no excuse.
func (l *ledger) checkQueue(ops []op) (violations []history.Violation) {
	adds, takes := ofKind(ops, history.Write), ofKind(ops, history.Read)
	slices.SortFunc(takes, func(a, b *op) int { return cmp.Compare(a.End, b.End) })
	added, taken := map[string]*op{}, map[string]*op{}
	for _, add := range adds {
		added[add.Value] = add
	}
	var mishaps []history.Violation
	for _, take := range takes {
		switch add := added[take.Value]; {
		case take.Value == "":
			continue
		case add == nil || add.Start > take.End || take.data != "" && take.data != dataOf(take.Value):
			violations = append(violations, history.Violation{Anomaly: history.Unwritten, Read: &take.Op})
		case taken[take.Value] != nil:
			violations = append(violations, blame(jobDoubled, take, taken[take.Value]))
		case take.data == "" && (!add.Failed || !l.failedWritesLandLate):
			mishaps = append(mishaps, blame(jobBare, take, add))
		}
		taken[take.Value] = take
	}
	for _, add := range adds {
		if add.Failed || taken[add.Value] != nil {
			continue
		}
		// A job is known to be gone once a take finds a later one, or none.
		for _, take := range takes[sort.Search(len(takes), func(i int) bool { return takes[i].End > add.End }):] {
			if later := added[take.Value]; take.Value == "" && take.Start > add.End || later != nil && later.Start > add.End {
				mishaps = append(mishaps, blame(jobLost, take, add))
				break
			}
		}
	}
	return append(violations, unexplained(mishaps, ofKind(ops, history.Loss), ofKind(ops, history.Delete))...)
}

func blame(anomaly history.Anomaly, take, cause *op) history.Violation {
	return history.Violation{Anomaly: anomaly, Read: &take.Op, Evidence: []*history.Op{&cause.Op}}
}

// unexplained drops the mishaps of jobs that were waiting during a loss, and one for each take that failed.
func unexplained(mishaps []history.Violation, losses, failedTakes []*op) (left []history.Violation) {
	// Giving the most urgent mishap the take that ends first finds as many pairs as there are.
	slices.SortFunc(mishaps, func(a, b history.Violation) int { return cmp.Compare(a.Read.End, b.Read.End) })
	slices.SortFunc(failedTakes, func(a, b *op) int { return cmp.Compare(a.End, b.End) })
	for _, m := range mishaps {
		from, to := m.Evidence[0].Start, m.Read.End
		if anyOverlaps(losses, from, to) {
			continue
		}
		if i := slices.IndexFunc(failedTakes, func(take *op) bool { return take.Start <= to && from <= take.End }); i >= 0 {
			failedTakes = slices.Delete(failedTakes, i, i+1)
		} else {
			left = append(left, m)
		}
	}
	return left
}
