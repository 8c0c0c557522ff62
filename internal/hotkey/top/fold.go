package top

import (
	"cmp"
	"math/bits"
	"slices"
	"strings"
)

// What can be told only from many keys: which segments are ids, as they take so many
// values. A real name among those gives itself away by having many keys under it.

const (
	// crowd is the most names that a segment may have without being taken for an id.
	crowd = 32
	// A name in a crowd stays if it has provenKeys under it. While room is being made,
	// promisingKeys will do, as they do for a first segment.
	provenKeys    = 8
	promisingKeys = 2
	// If more than maxNames are like that, they are ids with many keys each, such as
	// tenants. Then only those with largeShare of the crowd's requests stay.
	maxNames   = 64
	largeShare = 0.05
	// maxFirstNames is for a first segment, where the heaviest stay in any case.
	maxFirstNames = 256
)

// A path is a row on its way through fold.
type path struct {
	*Prefix
	separator byte
	name      string // the segment at the depth reached
	start     int    // where that starts in the prefix
	last      bool
}

func (p *path) descend(start int) {
	p.start, p.name, p.last = start, p.Prefix.Prefix[start:], true
	if i := strings.IndexByte(p.name, p.separator); i >= 0 {
		p.name, p.last = p.name[:i], false
	}
}

func (p *path) tail() string { return p.Prefix.Prefix[p.start+len(p.name):] }

// fold stars the crowded segments of rows, in place, and adds up those that become alike.
func fold(rows []Prefix, minKeys int) []Prefix {
	// A key of one segment never crowds out a prefix, nor one with another separator.
	type root struct {
		Place
		separator byte
	}
	roots := map[root][]*path{}
	paths := make([]path, len(rows))
	for i := range rows {
		if row := &rows[i]; row.Prefix != "" && !row.Hidden {
			paths[i] = path{Prefix: row, separator: separatorOf(row.Prefix)}
			paths[i].descend(0)
			at := root{row.Place, paths[i].separator}
			roots[at] = append(roots[at], &paths[i])
		}
	}
	for _, group := range roots {
		foldLevel(group, 0, minKeys)
	}
	type name struct {
		Place
		prefix string
	}
	return sum(rows, func(row *Prefix) name { return name{row.Place, row.Prefix} }, func(to, from *Prefix) {
		to.add(from.Load)
		to.Variety, to.Crowded = to.Variety|from.Variety, to.Crowded|from.Crowded
	})
}

// A branch is the paths that have one name for a segment.
type branch struct {
	paths    []*path
	variety  uint32
	requests float64
}

func (b *branch) keys() int { return bits.OnesCount32(b.variety) }

// foldLevel takes paths that are alike before depth.
func foldLevel(paths []*path, depth, minKeys int) {
	var ending, going []*path
	for _, p := range paths {
		if p.last {
			ending = append(ending, p)
		} else {
			going = append(going, p)
		}
	}
	branches(ending, depth, minKeys)
	for _, b := range branches(going, depth, minKeys) {
		if len(b.paths) == 1 {
			continue
		}
		for _, p := range b.paths {
			p.descend(p.start + len(p.name) + 1)
		}
		foldLevel(b.paths, depth+1, minKeys)
	}
}

// branches groups paths by name, after starring those of a crowd.
func branches(paths []*path, depth, minKeys int) map[string]*branch {
	byName, crowded := map[string]*branch{}, false
	for _, p := range paths {
		b := byName[p.name]
		if b == nil {
			b = &branch{}
			byName[p.name] = b
		}
		b.paths, b.variety, b.requests = append(b.paths, p), b.variety|p.Variety, b.requests+p.Requests
		crowded = crowded || p.Crowded&(1<<depth) != 0
	}
	if !crowded && len(byName) <= crowd {
		return byName
	}
	starred := cmp.Or(byName[star], &branch{})
	delete(byName, star)
	names := realNames(byName, starred, depth, minKeys)
	for name, b := range byName {
		if slices.Contains(names, name) {
			continue
		}
		for _, p := range b.paths {
			p.Prefix.Prefix = p.Prefix.Prefix[:p.start] + star + p.tail()
			p.name, p.Crowded = star, p.Crowded|1<<depth
		}
		starred.paths = append(starred.paths, b.paths...)
		delete(byName, name)
	}
	if len(starred.paths) > 0 {
		byName[star] = starred
	}
	return byName
}

// realNames returns those of a crowd that are not ids.
func realNames(byName map[string]*branch, starred *branch, depth, minKeys int) (names []string) {
	if depth == 0 {
		minKeys = promisingKeys
	}
	tails, total := idTails{}, starred.requests
	tails.add(starred)
	for name, b := range byName {
		// With one key under it, a first segment must at least have come up again and again.
		if total += b.requests; b.keys() >= minKeys || depth == 0 && !b.paths[0].last && samples(b.paths) >= provenKeys {
			names = append(names, name)
		} else {
			tails.add(b)
		}
	}
	small := func(name string) bool { return byName[name].requests < largeShare*total }
	if many := len(names); depth > 0 {
		return slices.DeleteFunc(names, func(name string) bool { return many > maxNames && small(name) || tails.cover(byName[name]) })
	} else if many > crowd {
		names = slices.DeleteFunc(names, func(name string) bool { return small(name) && tails.cover(byName[name]) })
	}
	slices.SortFunc(names, func(a, b string) int {
		return cmp.Or(cmp.Compare(byName[b].requests, byName[a].requests), cmp.Compare(a, b))
	})
	return names[:min(len(names), maxFirstNames)]
}

// idTails has the variety of keys for each way in which they go on after an id. A busy
// user has many keys, as a real name does, but they go on just as other users' do.
type idTails map[string]uint32

func (t idTails) add(b *branch) {
	for _, p := range b.paths {
		if tail := p.tail(); strings.ContainsFunc(tail, func(r rune) bool { return r != '*' && r != rune(p.separator) }) {
			t[tail] |= p.Variety
		}
	}
}

func (t idTails) cover(b *branch) bool {
	return !slices.ContainsFunc(b.paths, func(p *path) bool { return bits.OnesCount32(t[p.tail()]) < provenKeys })
}

func samples(paths []*path) (n int) {
	for _, p := range paths {
		n += p.Samples
	}
	return n
}

// heaviestPrefixes sorts rows, and adds all beyond the limit to their pool's row for the rest.
// Half of the places go by requests and half by bytes.
func heaviestPrefixes(rows []Prefix, limit int) []Prefix {
	byRequests := func(a, b Prefix) int {
		return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Prefix, b.Prefix))
	}
	if slices.SortFunc(rows, byRequests); len(rows) <= limit {
		return rows
	}
	slices.SortStableFunc(rows[limit/2:], func(a, b Prefix) int { return cmp.Compare(b.Bytes(), a.Bytes()) })
	rest := map[Place]*Prefix{}
	var kept []Prefix
	for i, row := range rows {
		if i < limit && row.Prefix != "" {
			kept = append(kept, row)
			continue
		}
		if rest[row.Place] == nil {
			rest[row.Place] = &Prefix{Place: row.Place}
		}
		rest[row.Place].add(row.Load)
	}
	for _, row := range rest {
		kept = append(kept, *row)
	}
	slices.SortFunc(kept, byRequests)
	return kept
}
