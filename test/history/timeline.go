package history

import (
	"cmp"
	"slices"
	"time"
)

// A timeline finds the highest-ranked of the marks made before a given time.
type timeline struct {
	marks []mark
	best  [][2]mark // the top two of marks[:i]
}

type mark struct {
	at, rank time.Duration
	op       *Op
}

func (t *timeline) add(at, rank time.Duration, op *Op) { t.marks = append(t.marks, mark{at, rank, op}) }

// index must follow the last add.
func (t *timeline) index() {
	slices.SortFunc(t.marks, func(a, b mark) int { return cmp.Compare(a.at, b.at) })
	top := [2]mark{{rank: -Never}, {rank: -Never}}
	t.best = append(make([][2]mark, 0, len(t.marks)+1), top)
	for _, m := range t.marks {
		if m.rank > top[0].rank {
			top = [2]mark{m, top[0]}
		} else if m.rank > top[1].rank {
			top[1] = m
		}
		t.best = append(t.best, top)
	}
}

// bestBefore gives marks of rank -Never where there are too few.
func (t *timeline) bestBefore(at time.Duration) (first, second mark) {
	i, _ := slices.BinarySearchFunc(t.marks, at, func(m mark, at time.Duration) int { return cmp.Compare(m.at, at) })
	return t.best[i][0], t.best[i][1]
}
