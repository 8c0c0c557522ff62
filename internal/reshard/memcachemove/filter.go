package memcachemove

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/reshard/move"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// filter is the stage after the switch: it keeps requests from meeting a
// placeholder that an unfinished fill left. No new ones are made by then.
type filter struct {
	moves move.Map
	next  stage.Handler
}

// Screen implements stage.Stage.
func (f *filter) Screen(access *stage.Access) stage.Verdict { return claimIfMoving(f.moves, access) }

// Handle implements stage.Handler.
func (f *filter) Handle(op *stage.Op, done stage.Done) {
	path, moved := f.moves.Path(op.Home, op.Keys[0])
	if !moved || op.Command.Name == "set" {
		f.next.Handle(op, done)
		return
	}
	c := &check{next: f.next, op: op, done: done, place: path.To, owner: f.moves.Server(path.To)}
	c.owner.Send(op.Client, inspectRequest(op.Keys[0]), protocol.Meta, c.advance)
}

// check is one request on its way past the filter.
//
//	inspecting ─▶ releasing a placeholder or a lease, if there is one ─▶ run
type check struct {
	next  stage.Handler
	op    *stage.Op
	done  stage.Done
	place routing.Place
	owner stage.Server
}

func (c *check) advance(result stage.Result) {
	found, err := parseStatus(result.Reply)
	if result.Err != nil {
		err = fmt.Errorf("it did not answer (%s)", result.Err.Failure)
	}
	switch {
	case err != nil:
		message := fmt.Sprintf("the request was not sent: %v", move.Blame(c.place, err))
		c.done(stage.Result{Err: &pool.Error{Failure: pool.Unavailable, Message: message}})
	case found.isPlaceholder():
		c.owner.Send(c.op.Client, releaseRequest(c.op.Keys[0], found.cas), protocol.Meta, c.advance)
	case found.won:
		c.owner.Send(c.op.Client, memcache.ReturnLeaseRequest(c.op.Keys[0], found.cas), protocol.Meta, c.advance)
	default:
		c.next.Handle(c.op, c.done)
	}
}
