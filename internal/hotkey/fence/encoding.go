package fence

import "encoding/binary"

// format starts a stored ledger, which is a list of varints.
const format = 1

func (l *ledger) encode() []byte {
	words := []int64{
		format, int64(l.uncounted), int64(l.end), int64(l.doomed), int64(l.unsure), int64(l.value), l.votes,
		int64(l.lastSet), int64(l.queue), int64(l.starved), int64(l.drain), int64(l.version),
		bit(l.missed) | bit(l.current)<<1 | bit(l.mayQueue)<<2, int64(len(l.loads)), l.wasted, int64(l.era),
	}
	for _, some := range l.loads {
		words = append(words, int64(l.end-some.end), some.count)
	}
	for _, p := range l.passes {
		words = append(words, int64(p.id), int64(p.end))
	}
	stored := make([]byte, 0, 6*len(words))
	for _, word := range words {
		stored = binary.AppendVarint(stored, word)
	}
	return stored
}

func bit(b bool) int64 {
	if b {
		return 1
	}
	return 0
}

const headWords = 16

func decode(stored []byte) (l ledger, ok bool) {
	w := make([]int64, 0, 2*headWords)
	for len(stored) > 0 {
		word, size := binary.Varint(stored)
		if size <= 0 {
			return l, false
		}
		w, stored = append(w, word), stored[size:]
	}
	if len(w) < headWords || w[0] != format || (len(w)-headWords)%2 != 0 {
		return l, false
	}
	l = ledger{
		uncounted: instant(w[1]), end: instant(w[2]), doomed: instant(w[3]), unsure: instant(w[4]), value: uint64(w[5]), votes: w[6],
		lastSet: instant(w[7]), queue: instant(w[8]), starved: instant(w[9]), drain: instant(w[10]), version: uint64(w[11]),
		missed: w[12]&1 != 0, current: w[12]&2 != 0, mayQueue: w[12]&4 != 0, wasted: w[14], era: uint64(w[15]),
	}
	for rest := w[headWords:]; len(rest) > 0; rest = rest[2:] {
		if int64(len(l.loads)) < w[13] {
			l.loads = append(l.loads, loads{l.end - instant(rest[0]), rest[1]})
		} else {
			l.passes = append(l.passes, pass{uint64(rest[0]), instant(rest[1])})
		}
	}
	return l, true
}
