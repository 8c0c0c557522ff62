package resp

import (
	"math"
	"slices"
	"strings"
)

// A keyRange is one of a server's key specifications: where a run of keys starts,
// and where it ends.
type keyRange struct {
	// The run starts at index or, if there is a keyword, after that. It is sought from
	// index on, or backwards if that is negative.
	index   int
	keyword string

	step int
	// last counts from the start or, if negative, from the end of the first
	// 1/limit of the remaining arguments.
	last, limit int
	// If counted, a number at countAt says how many keys there are from firstAt on.
	// Both count from the start.
	counted          bool
	countAt, firstAt int
}

type keyRanges []keyRange

// keyRangesOf reads the fields of COMMAND INFO, or says why they do not give the keys.
func keyRangesOf(fields []Value, movable bool) (ranges keyRanges, problem string) {
	var inexact bool
	for _, item := range fields[keySpecsField].Items() {
		spec := item.Fields()
		for _, flag := range spec["flags"].Items() {
			switch flag.Text() {
			case "not_key":
				return nil, keyless
			case "incomplete", "variable_flags": // the server then runs the command's own code to find them
				inexact = true
			}
		}
		ranges = append(ranges, readKeySpec(spec["begin_search"], spec["find_keys"]))
	}
	if !movable { // every version gives these three numbers alike
		first, last := small(fields[firstKeyField]), small(fields[lastKeyField])
		if first == 0 {
			return nil, keyless
		}
		if last >= 0 {
			last = max(last-first, 0)
		}
		ranges, inexact = keyRanges{{index: first, last: last, step: small(fields[stepField])}}, false
	}
	if inexact || len(ranges) == 0 || slices.ContainsFunc(ranges, keyRange.unusable) {
		return nil, hidesKeys
	}
	return ranges, ""
}

// readKeySpec returns an unusable range for a type that it does not know.
func readKeySpec(begin, find Value) (r keyRange) {
	switch spec := begin.Field("spec").Fields(); begin.Field("type").Text() {
	case "index":
		r.index = small(spec["index"])
	case "keyword":
		r.index, r.keyword = small(spec["startfrom"]), strings.ToLower(spec["keyword"].Text())
	}
	switch spec := find.Field("spec").Fields(); find.Field("type").Text() {
	case "range":
		r.step, r.last, r.limit = small(spec["keystep"]), small(spec["lastkey"]), small(spec["limit"])
	case "keynum":
		r.step, r.counted, r.countAt, r.firstAt = small(spec["keystep"]), true, small(spec["keynumidx"]), small(spec["firstkey"])
	}
	return r
}

// small keeps sums and products of a server's numbers from overflowing.
func small(number Value) int { return int(min(max(number.Int(), math.MinInt32), math.MaxInt32)) }

func (r keyRange) unusable() bool {
	return r.index == 0 || r.index < 0 && r.keyword == "" || r.step < 1 || r.limit < 0 || r.countAt < 0 || r.firstAt < 0
}

// find returns the keys in the order written. They are not certain if the command
// might read the arguments otherwise.
func (ranges keyRanges) find(args [][]byte) (keys [][]byte, certain bool) {
	var positions []int
	for _, r := range ranges {
		first, last, ok := r.span(args)
		if !ok {
			return nil, false
		}
		for at := first; at <= min(last, len(args)-1); at += r.step {
			positions = append(positions, at)
		}
	}
	slices.Sort(positions)
	for _, at := range slices.Compact(positions) {
		keys = append(keys, args[at])
	}
	return keys, true
}

func (r keyRange) span(args [][]byte) (first, last int, certain bool) {
	if first = r.index; r.keyword != "" {
		from, to := r.index, len(args)-2
		if r.index < 0 {
			from, to = 1, min(to, len(args)+r.index)
		}
		first = 0
		for at := from; at <= to; at++ {
			if isOption(args[at], r.keyword) {
				if first != 0 { // the server's rule takes one, but GEORADIUS, for one, obeys the other
					return 0, 0, false
				}
				first = at + 1
			}
		}
	}
	switch {
	case first == 0 || first >= len(args):
		return 1, 0, true
	case r.counted:
		if first+r.countAt >= len(args) {
			return 0, 0, false
		}
		count, ok := parseInt(args[first+r.countAt])
		if first += r.firstAt; !ok || count < 0 || count > int64(len(args)) {
			return 0, 0, false
		}
		last = first + (int(count)-1)*r.step
		return first, last, last < len(args)
	case r.last >= 0:
		return first, first + r.last, true
	}
	return first, first + (len(args)-first)/max(r.limit, 1) + r.last, true
}
