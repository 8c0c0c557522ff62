package blocking

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// unblockPause is the time between tries to wake a command that has yet to block.
	unblockPause = 2 * time.Millisecond
	// serverTick is how late an idle Redis may notice a timeout, at its lowest hz.
	serverTick = time.Second
)

var (
	askClientID  = command.Array("CLIENT", "ID")
	errWithdrawn = &pool.Error{Failure: pool.Unavailable, Message: "the request was withdrawn before it was sent"}
)

// An attempt is one sending of a blocking command. It passes through the stages
// like any other request, and so is in flight. Lest it hold up a barrier, the next
// plan parks it: the stages are told that it timed out, while it stays on its
// server. Its reply later passes the stages of the plan then in force, which clear
// the copies that exist by then.
type attempt struct {
	*Blocker
	sent   *protocol.Request
	blocks time.Duration // at most
	sliced bool          // that is less than the client has left

	backend *pool.Backend // nil until the stages let the command through
	at      routing.Place
	shared  stage.Server  // the same server
	id      *stage.Result // the reply to CLIENT ID on backend
	result  *stage.Result // once it has passed the stages

	stages         stage.Done // set while they wait for the server's reply
	parked         bool
	interrupted    bool
	answered       bool
	releaseBarrier func() // set once a plan waits for a parked attempt to end
}

func (a *attempt) run() stage.Result {
	t, leaving := a.task, a.Leaving()
	a.attempt = a
	longest := a.request.longestBlock(a.Routes())
	a.sent, a.blocks = a.request.shortened(a.Routes().Env.Now(), longest, leaving)
	a.sliced = longest < forever && a.blocks == longest
	client := a.Client()
	client.Private = a.connect
	client.Waiter = func(stages stage.Done) stage.Done {
		a.stages = stages
		return a.heardServer
	}
	a.Run(a.sent, client, func(result stage.Result) {
		if !a.parked {
			a.end(result)
		}
	})

	disturbed := func() bool { return a.ended() || a.interrupted }
	placed := func() bool { return a.id != nil || disturbed() }
	if a.turn != nil {
		t.WaitFor(a.Routes().Home.Timeout, placed) // a silent server must not stop the line
	}
	if !a.interrupted {
		a.leaveLine()
	}
	if leaving && !a.request.understood { // so its timeout could not be shortened
		t.Until(placed)
		a.interrupted = a.interrupted || a.id != nil
	}
	t.Until(disturbed)
	var refusal *pool.Error
	if !a.ended() && a.backend != nil {
		refusal = a.unblock()
	}
	t.Until(a.ended)
	return a.finish(refusal)
}

func (a *attempt) connect(table *routing.Pool, index int) (*pool.Backend, *pool.Error) {
	if a.interrupted {
		return nil, errWithdrawn
	}
	at := routing.Place{Pool: table, Server: index}
	backend, err := a.Borrow(at, a.Client().RESP3)
	if err != nil {
		return nil, err
	}
	if a.backend != nil { // the command has been redirected
		a.Later(0, a.backend.Close)
	}
	a.backend, a.at, a.shared, a.id = backend, at, a.Routes().Server(at), nil
	backend.Timeout = a.blocks + table.Timeout + serverTick
	if !a.sent.Command.Is(protocol.Write) {
		backend.CheckRole() // a replica would let it wait there
	}
	// Both go in one write, so the server has the command by the time it answers this.
	command.Send(backend, askClientID, func(result stage.Result) { a.keep(&a.id, result) })
	return backend, nil
}

// park reports false unless the attempt is on the server that the newest plan has for its keys.
func (a *attempt) park() bool {
	if a.interrupted || a.backend == nil || a.stages == nil && !a.parked {
		return false
	}
	routes := a.Routes()
	at, stays := routes.StillAt(a.at, a.sent.Keys)
	if !stays || a.held() {
		return false
	}
	a.at, a.shared, a.parked = at, routes.Server(at), true
	if stages := a.stages; stages != nil {
		a.stages = nil
		stages(command.NullArray(a))
	}
	return true
}

// unblock has the server end the wait as a timeout would, so that an element that it
// has just popped still arrives. Closing the connection is the last resort.
func (a *attempt) unblock() (refusal *pool.Error) {
	t := a.task
	defer a.Later(a.at.Pool.Timeout, a.backend.Close)()
	t.Until(func() bool { return a.id != nil || a.ended() })
	for !a.ended() && a.id.Err == nil && !a.backend.Closed() {
		if a.id.Failed {
			a.backend.Close()
			return command.FailureOf(*a.id, "CLIENT ID")
		}
		wire := command.Array("CLIENT", "UNBLOCK", resp.Value(a.id.Reply).Text())
		result := t.Await(func(done stage.Done) { a.shared.Send(stage.Client{}, wire, protocol.Single, done) })
		switch {
		case result.Failed:
			a.backend.Close()
			return command.FailureOf(result, "CLIENT UNBLOCK")
		case result.Err != nil && result.Err.MayHaveRun():
			a.backend.Close() // or it may yet run, and wake the connection's next user
		case resp.Value(result.Reply).Int() == 1:
			t.Until(a.ended)
		default:
			t.WaitFor(unblockPause, a.ended)
		}
	}
	return nil
}

func (a *attempt) heardServer(result stage.Result) {
	a.answered = true
	switch stages := a.stages; {
	case stages != nil:
		a.stages = nil
		stages(result)
	case resp.Value(result.Reply).IsNull() || result.Err != nil && !result.Err.MayHaveRun():
		a.end(result)
	default:
		result.Reply = bytes.Clone(result.Reply)
		a.Settle(a.sent, result, a.end)
	}
}

func (a *attempt) end(result stage.Result) { a.keep(&a.result, result) }

func (a *attempt) ended() bool { return a.result != nil }

func (a *attempt) keep(in **stage.Result, result stage.Result) {
	result.Reply = bytes.Clone(result.Reply)
	if *in = &result; a.attempt == a {
		a.task.Wake()
	}
}

func (a *attempt) finish(refusal *pool.Error) stage.Result {
	result := *a.result
	a.attempt = nil
	if a.backend != nil {
		// A primary that is demoted says so to its blocked clients, and hangs up.
		if result.Err != nil || bytes.HasPrefix(result.Reply, []byte("-UNBLOCKED force")) {
			a.backend.Close()
		}
		a.Return(a.backend)
	}
	if a.releaseBarrier != nil {
		a.releaseBarrier()
	}
	if result.Err != nil && refusal != nil {
		result.Err = &pool.Error{Failure: result.Err.Failure, Message: result.Err.Message + "; " + refusal.Message}
	}
	return result
}
