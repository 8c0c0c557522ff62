package commands

import (
	"encoding/binary"

	"github.com/cespare/xxhash/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// place is one server of the table in force.
type place struct {
	pool  *routing.Pool
	index int
}

func (at place) String() string { return routing.Place{Pool: at.pool, Server: at.index}.String() }

// sameStore sees through names, pools and addresses. The two may be of different tables.
func (at place) sameStore(other place) bool {
	return at.keyspace() == other.keyspace() || at.pool.ServerID(at.index) == other.pool.ServerID(other.index)
}

// stillAt reports whether the newest plan serves all the keys from the server that
// they were at, and gives its place there.
func (c *Client) stillAt(was place, keys [][]byte) (at place, stays bool) {
	if c.View().Table.Pool(c.Home().Name) != c.Home() {
		return at, false // the listener has lost its pool
	}
	at = was
	for _, key := range keys {
		route := c.Locate(key)
		if at = (place{route.Pool, route.Owner}); !at.sameStore(was) || c.outOfService(at) {
			return at, false
		}
	}
	return at, true
}

// places lists every server that can hold one of the client's keys, always in
// the same order for one table.
func (c *Client) places() []place { return placesOf(c.Home()) }

func placesOf(home *routing.Pool) (all []place) {
	for _, pool := range home.Reach() {
		for index := range pool.Servers {
			all = append(all, place{pool, index})
		}
	}
	return all
}

// placementDigest changes when the client's keys may have changed servers, or a
// server its address. It is the same on every proxy that has the same table.
func (c *Client) placementDigest() uint64 {
	digest := xxhash.New()
	_, _ = digest.WriteString(c.View().Plan.Routing.Text)
	for _, reached := range c.Home().Reach() {
		_, _ = digest.Write(binary.BigEndian.AppendUint64(nil, reached.ShardDigest()))
	}
	return digest.Sum64()
}

// broadcast sends one request to each server, and gives done their results, in
// the same order, to keep. RESP replies come in RESP2.
func (c *Client) broadcast(servers []place, wire []byte, shape protocol.Shape, done func([]stage.Result)) {
	queries := make([]query, len(servers))
	for i, at := range servers {
		queries[i] = query{at, wire}
	}
	c.sendAll(queries, shape, done)
}

// A query is a request for one server.
type query struct {
	to   place
	wire []byte
}

// sendAll is broadcast for requests that differ.
func (c *Client) sendAll(queries []query, shape protocol.Shape, done func([]stage.Result)) {
	results := make([]stage.Result, len(queries))
	steps := newCountdown(func() { done(results) })
	for i, q := range queries {
		steps.add()
		c.Env().Server(q.to.pool, q.to.index).Send(c.Client(), q.wire, shape, func(result stage.Result) {
			results[i] = *retained(result)
			steps.end()
		})
	}
	steps.end()
}

// A countdown calls done once every step has ended. Starting the others is its
// first step, since any of them may end at once.
type countdown struct {
	pending int
	done    func()
}

func newCountdown(done func()) *countdown { return &countdown{1, done} }

func (c *countdown) add() { c.pending++ }

func (c *countdown) end() {
	if c.pending--; c.pending == 0 {
		c.done()
	}
}
