package redismove

import (
	"context"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/pool"
)

const (
	// A piece starts with few elements, since they may be large.
	firstPiece, maxPiece = 8, 4096
	// elementOverhead is about what a server keeps beside each string of a collection.
	elementOverhead = 32
	// maxFieldExpiry is the latest that Redis takes for a field of a hash.
	maxFieldExpiry = 1<<46 - 1
)

// A pieceSize keeps the number of elements in a piece at what fits a batch.
type pieceSize struct {
	count int
	batch int64
}

func (g *pieceSize) saw(size int64) {
	g.count = int(max(1, min(int64(g.count)*g.batch/max(size, 1), 2*int64(g.count), maxPiece)))
}

func sizeOf(words [][]byte) (size int64) {
	for _, word := range words {
		size += int64(len(word)) + elementOverhead
	}
	return size
}

// A reader turns a key into the writes that build it under another name.
type reader struct {
	item
	cursor
	pieceSize
	from *source
	name []byte
}

var readers = map[kind]func(*reader, context.Context) (write, error){
	kindString:    (*reader).readString,
	kindList:      (*reader).readList,
	kindSet:       (*reader).readSet,
	kindSortedSet: (*reader).readSortedSet,
	kindHash:      (*reader).readHash,
}

func (a *Attempt) newReader(src *source, it item, name []byte) *reader {
	return &reader{item: it, pieceSize: pieceSize{firstPiece, a.sizes.batch}, from: src, name: name}
}

func (r *reader) next(ctx context.Context) (write, error) {
	piece, err := readers[r.kind](r, ctx)
	r.saw(piece.size)
	return piece, err
}

func (r *reader) piece(name string, words [][]byte) write {
	if len(words) == 0 {
		return write{}
	}
	return write{commands: []pool.Request{cmd(name, r.name, words)}, size: sizeOf(words)}
}

// readString gives the string its whole length first, so that it is not moved as it grows.
func (r *reader) readString(ctx context.Context) (piece write, err error) {
	replies, err := r.from.ask(ctx, cmd("STRLEN", r.key), cmd("GETRANGE", r.key, r.position, r.position+uint64(r.batch)-1))
	if err != nil {
		return piece, err
	}
	length, text := replies[0].Int(), replies[1].Bytes()
	if r.position == 0 && length > 0 {
		piece.reserve = length
		piece.add(cmd("SETRANGE", r.name, length-1, "\x00"))
	}
	piece.add(cmd("SETRANGE", r.name, r.position, text))
	piece.size = int64(len(text))
	r.position += uint64(len(text))
	r.ended = int64(len(text)) < r.batch
	return piece, nil
}

func (r *reader) readList(ctx context.Context) (write, error) {
	reply, err := r.from.do(ctx, "LRANGE", r.key, r.position, r.position+uint64(r.count)-1)
	elements := reply.Words()
	r.position += uint64(len(elements))
	r.ended = len(elements) < r.count
	return r.piece("RPUSH", elements), err
}

func (r *reader) scan(ctx context.Context, name string) ([][]byte, error) {
	return r.advance(r.from.do(ctx, name, r.key, r.position, "COUNT", r.count))
}

func (r *reader) readSet(ctx context.Context) (write, error) {
	members, err := r.scan(ctx, "SSCAN")
	return r.piece("SADD", members), err
}

func (r *reader) readSortedSet(ctx context.Context) (write, error) {
	pairs, err := r.scan(ctx, "ZSCAN")
	for pair := range slices.Chunk(pairs, 2) {
		slices.Reverse(pair)
	}
	return r.piece("ZADD", pairs), err
}

func (r *reader) readHash(ctx context.Context) (write, error) {
	pairs, err := r.scan(ctx, "HSCAN")
	piece := r.piece("HSET", pairs)
	if err != nil || len(pairs) == 0 || !r.from.hasExpiringFields() {
		return piece, err
	}
	var fields [][]byte
	for pair := range slices.Chunk(pairs, 2) {
		fields = append(fields, pair[0])
	}
	reply, err := r.from.do(ctx, "HPEXPIRETIME", r.key, "FIELDS", len(fields), fields)
	if err != nil {
		return piece, err
	}
	times := reply.Items()
	skew := r.from.leaves(r.key).skewFrom(&r.from.process)
	for i, at := range times[:min(len(times), len(fields))] {
		if at := at.Int(); at != -1 {
			piece.add(cmd("HPEXPIREAT", r.name, shift(at, skew, maxFieldExpiry), "FIELDS", 1, fields[i]))
		}
	}
	return piece, nil
}

// hasExpiringFields goes by the counters that came with that, in Redis and in Valkey.
func (p *process) hasExpiringFields() bool {
	return p.info["expired_subkeys"] != "" || p.info["expired_fields"] != ""
}
