package store

import (
	"bytes"
	"context"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A Sender takes requests to one server, in order, and copies wire. A stage.Server is one.
type Sender interface {
	Send(client stage.Client, wire []byte, shape protocol.Shape, done stage.Done)
}

// Impatient is a Sender whose requests soon time out: see stage.Client.
type Impatient struct{ Sender }

// Send implements Sender.
func (i Impatient) Send(client stage.Client, wire []byte, shape protocol.Shape, done stage.Done) {
	client.Impatient = true
	i.Sender.Send(client, wire, shape, done)
}

// A Chain is the way to an op's key through the stages below, since a reshard or an
// outage may have it elsewhere than on its owner.
type Chain struct {
	Env  stage.Env
	Next stage.Handler
	Op   *stage.Op
}

// Send implements Sender.
func (c Chain) Send(client stage.Client, wire []byte, _ protocol.Shape, done stage.Done) {
	op := c.Env.Derive(c.Op, wire)
	op.Client = client
	c.Next.Handle(op, done)
}

// maxBatchBytes is how much a Batch holds before it sends unasked.
const maxBatchBytes = 4 << 20

// A Batch is a Target on a blocking connection. It gathers requests, so that many
// fills take each of their steps in one round trip.
type Batch struct {
	ctx  context.Context
	conn *pool.Conn

	requests []pool.Request
	dones    []stage.Done
	size     int
	flushing bool
	err      error
}

// NewBatch returns an empty one, which ctx bounds.
func NewBatch(ctx context.Context, conn *pool.Conn) *Batch { return &Batch{ctx: ctx, conn: conn} }

// Send implements Sender.
func (b *Batch) Send(_ stage.Client, wire []byte, shape protocol.Shape, done stage.Done) {
	if b.size > maxBatchBytes && !b.flushing {
		_ = b.Flush() // the next one repeats the error
	}
	if b.err == nil {
		b.requests, b.dones = append(b.requests, pool.Request{Wire: bytes.Clone(wire), Shape: shape}), append(b.dones, done)
		b.size += len(wire)
	}
}

// Connection implements Target. A Batch does not outlive its one connection.
func (*Batch) Connection() uint64 { return 0 }

// Flush runs what was sent, and what the replies lead to. After an error, the requests
// that are left get no reply.
func (b *Batch) Flush() error {
	for b.flushing = true; len(b.requests) > 0 && b.err == nil; {
		requests, dones := b.requests, b.dones
		b.requests, b.dones, b.size = nil, nil, 0
		b.err = b.conn.Each(b.ctx, requests, func(i int, reply []byte, failed bool) {
			dones[i](stage.Result{Reply: reply, Failed: failed})
		})
	}
	b.flushing = false
	return b.err
}

// Do runs one request on a blocking connection. The caller may keep the reply, whose
// Err is also the error.
func (r Request) Do(ctx context.Context, conn *pool.Conn) (reply Reply, err error) {
	err = conn.Each(ctx, []pool.Request{{Wire: r.Wire, Shape: r.Shape, Keys: r.keys}}, func(_ int, raw []byte, failed bool) {
		reply = r.Decode(stage.Result{Reply: raw, Failed: failed})
	})
	if err != nil {
		reply = Reply{Outcome: Unanswered, Err: err}
	}
	return reply, reply.Err
}
