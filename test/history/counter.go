package history

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// An Increment is one that succeeded, and the Total that it was told.
type Increment struct {
	Delta, Total int64
	Start, End   time.Duration
	// Client and Turn give the order in which one connection sent its own.
	Client, Turn int
}

// CheckCounter takes all the increments of a counter that began at zero, each by more than
// zero. Their totals give the only order that they can have run in, so unlike Check it
// can demand linearizability.
func CheckCounter(increments []Increment) error {
	var before, latest Increment // in that order: the last, and the one that started last
	turns := map[int]int{}
	for _, next := range slices.SortedFunc(slices.Values(increments), func(a, b Increment) int { return cmp.Compare(a.Total, b.Total) }) {
		switch {
		case next.Total-next.Delta != before.Total:
			return fmt.Errorf("%+v does not follow from the total before it, %d", next, before.Total)
		case next.End < latest.Start:
			return fmt.Errorf("%+v was acknowledged before %+v began, yet ran after it", next, latest)
		case next.Turn < turns[next.Client]:
			return fmt.Errorf("%+v ran after its connection's turn %d", next, turns[next.Client])
		}
		if before, turns[next.Client] = next, next.Turn; next.Start > latest.Start {
			latest = next
		}
	}
	return nil
}
