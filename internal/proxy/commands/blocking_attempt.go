package commands

import (
	"bytes"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// unblockPause is the time between tries to wake a command that has yet to block.
const unblockPause = 2 * time.Millisecond

var (
	askClientID  = redcon.AppendAny(nil, []string{"CLIENT", "ID"})
	errWithdrawn = &pool.Error{Failure: pool.Unavailable, Message: "the request was withdrawn before it was sent"}
)

// An attempt is one sending of a blocking command. It passes through the stages
// like any other request, and so is in flight. Lest it hold up a barrier, the next
// plan parks it: the stages are told that it timed out, while it stays on its
// server. Its reply later passes the stages of the plan then in force, which clear
// the copies that exist by then.
type attempt struct {
	client  *Client
	request *protocol.Request
	blocks  time.Duration // at most
	placed  func()        // hears that the server has it
	ended   stage.Done
	// unwanted means that the client is leaving, and the timeout could not be shortened.
	unwanted bool

	backend *pool.Backend // nil until the stages let the command through
	at      place
	shared  stage.Server  // the same server
	id      *stage.Result // the reply to CLIENT ID on backend

	stages         stage.Done // set while they wait for the server's reply
	parked         bool
	answered       bool
	releaseBarrier func() // set once a plan waits for a parked attempt to end

	interrupted bool
	stopWaiting func()      // cancels the limit on an interruption
	unblocking  bool        // a CLIENT UNBLOCK is in flight
	refusal     *pool.Error // why the server would not unblock
	result      *stage.Result
}

func (a *attempt) start() {
	client := a.client.Client()
	client.Private = a.connect
	client.Waiter = func(stages stage.Done) stage.Done {
		a.stages = stages
		return a.heardServer
	}
	a.client.Run(a.request, client, func(result stage.Result) {
		if !a.parked {
			a.heard(result)
		}
	})
}

func (a *attempt) connect(table *routing.Pool, index int) (*pool.Backend, *pool.Error) {
	if a.interrupted {
		return nil, errWithdrawn
	}
	c := a.client
	backend, err := c.Borrow(table, index, c.Client().RESP3)
	if err != nil {
		return nil, err
	}
	if a.backend != nil { // a Cluster has redirected the command
		c.Later(0, a.backend.Close)
		a.id = nil
	}
	a.backend, a.at, a.shared = backend, place{table, index}, c.Env().Server(table, index)
	backend.Timeout = a.blocks + table.Timeout + serverTick
	if !a.request.Command.Is(protocol.Write) {
		backend.CheckRole() // a replica would let it wait there
	}
	// Both go in one write, so the server has the command by the time it answers this.
	runErrand(backend, askClientID, func(result stage.Result) {
		a.id = retained(result)
		switch {
		case a.interrupted:
			a.unblock()
		case a.unwanted:
			a.interrupt()
		default:
			a.placed()
		}
	})
	return backend, nil
}

// placeUnderNewPlan reports whether the attempt is on the server that the newest
// plan has for its keys.
func (a *attempt) placeUnderNewPlan() (at place, stays bool) {
	if a.interrupted || a.backend == nil || a.stages == nil && !a.parked {
		return at, false
	}
	return a.client.stillAt(a.at, a.request.Keys)
}

func (a *attempt) park(at place) {
	a.at, a.shared, a.parked = at, a.client.Env().Server(at.pool, at.index), true
	if stages := a.stages; stages != nil {
		a.stages = nil
		stages(stage.Result{Reply: abortedReply(a.client)})
	}
}

// displace takes the attempt off its server before the newest plan's barrier passes.
func (a *attempt) displace() {
	if a.parked && a.releaseBarrier == nil {
		a.releaseBarrier = a.client.DelayBarrier()
	}
	a.interrupt()
}

func (a *attempt) heardServer(result stage.Result) {
	a.answered = true
	switch stages := a.stages; {
	case stages != nil:
		a.stages = nil
		stages(result)
	case isNull(result.Reply) || result.Err != nil && !result.Err.MayHaveRun():
		a.heard(result)
	default:
		a.client.Settle(a.request, *retained(result), a.heard)
	}
}

// interrupt has the server end the wait as a timeout would, so that an element
// that it has just popped still arrives. Closing the connection is the last resort.
func (a *attempt) interrupt() {
	if a.interrupted {
		return
	}
	a.interrupted = true
	if a.backend != nil && a.result == nil {
		a.stopWaiting = a.client.Later(a.at.pool.Timeout, a.backend.Close)
		a.unblock()
	}
}

func (a *attempt) unblock() {
	if !a.interrupted || a.id == nil || a.id.Err != nil || a.result != nil || a.backend.Closed() {
		return
	}
	if a.id.Failed {
		a.refusal = failureOf(*a.id, "CLIENT ID")
		a.backend.Close()
		return
	}
	a.unblocking = true
	wire := redcon.AppendAny(nil, []string{"CLIENT", "UNBLOCK", string(scalarOf(a.id.Reply))})
	a.shared.Send(stage.Client{}, wire, protocol.Single, a.unblocked)
}

func (a *attempt) unblocked(result stage.Result) {
	if result.Failed {
		a.refusal = failureOf(result, "CLIENT UNBLOCK")
	}
	// One that timed out may yet run, and wake the connection's next user.
	if result.Failed || result.Err != nil && result.Err.MayHaveRun() {
		a.backend.Close()
	}
	a.unblocking = false
	if a.result != nil {
		a.end(*a.result)
	} else if string(result.Reply) != ":1\r\n" {
		a.client.Later(unblockPause, a.unblock)
	}
}

func (a *attempt) heard(result stage.Result) {
	if a.unblocking {
		a.result = retained(result)
		return
	}
	a.result = &stage.Result{}
	a.end(result)
}

func (a *attempt) end(result stage.Result) {
	if a.stopWaiting != nil {
		a.stopWaiting()
	}
	if a.backend != nil {
		// A primary that is demoted says so to its blocked clients, and hangs up.
		if result.Err != nil || bytes.HasPrefix(result.Reply, []byte("-UNBLOCKED force")) {
			a.backend.Close()
		}
		a.client.Return(a.backend)
	}
	if result.Err != nil && a.refusal != nil {
		result.Err = &pool.Error{Failure: result.Err.Failure, Message: result.Err.Message + "; " + a.refusal.Message}
	}
	a.ended(result)
	if a.releaseBarrier != nil {
		a.releaseBarrier()
	}
}
