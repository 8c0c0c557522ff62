package command

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A PoolSession is what a command for a whole pool needs, in either protocol.
type PoolSession interface {
	Session
	Listener() *config.Listener
	// Codec may make replies, but must not parse.
	Codec() protocol.Codec
	// RunAt sends a request of the proxy's own through the stages of the newest plan,
	// to an owner that the listener may not reach.
	RunAt(owner routing.Place, wire []byte, done stage.Done)
	// Stages returns those of a pool of the newest plan.
	Stages(pool *routing.Pool) []stage.Stage
}

// Refused answers a command for a whole pool that cannot run now.
func Refused(s PoolSession, req *protocol.Request, why string) stage.Result {
	return refused(s, req, protocol.ServerError, why)
}

// NotAllowed answers one for which the listener lacks a permission.
func NotAllowed(s PoolSession, req *protocol.Request, needed config.Permission) stage.Result {
	return refused(s, req, protocol.ClientError, fmt.Sprintf("it needs allow: [%s] on the listener", needed))
}

func refused(s PoolSession, req *protocol.Request, kind protocol.ErrorKind, why string) stage.Result {
	return stage.Result{Reply: s.Codec().AppendError(nil, kind, req.Command.Name+" is refused: "+why), Failed: true}
}

// An EmptyWrite is a write on a condition that never holds, so it spares a value set
// since a flush. It is nil for a pinned key that no client can name.
type EmptyWrite func(key []byte) []byte

// Flush is a write to every key: it sends req to every server, and then clears every hot key.
//
// Servers flush at different moments, so a copy on one that is done may be filled
// from an owner that is not. Hence the second step, whatever came of the first.
// A replica may be filled in the same way, so replicated pools are flushed twice.
//
// The first step is in flight for its plan's barrier, so the fleet gets at most one
// plan further meanwhile. That plan moves and diverts no key yet, and still lists
// every copy that a proxy may read.
func Flush(s PoolSession, t *Task, req *protocol.Request, emptyWrite EmptyWrite) stage.Result {
	if !s.Listener().Allows(config.AllowFlush) {
		return NotAllowed(s, req, config.AllowFlush)
	}
	after := warnStages(s, t, req)
	routes := s.Routes()
	switch why := routes.Obstacle(); {
	case routes.Plan.Reshard != nil:
		return Refused(s, req, "a reshard is under way")
	case why != "":
		return Refused(s, req, why)
	}
	servers := slices.DeleteFunc(storesToFlush(routes, req), func(at routing.Place) bool {
		absence := routes.Plan.Replication.Absence(at.ID())
		return absence != nil && !absence.State.Written() // it is emptied before it returns
	})
	flush := func() stage.Result {
		return Worst(t.All(len(servers)+len(after), func(i int, done stage.Done) {
			if i < len(servers) {
				s.Routes().Server(servers[i]).Send(s.Client(), req.Wire, protocol.Single, done)
			} else {
				after[i-len(servers)](done)
			}
		}))
	}
	result := flush()
	if routes.Replicated() && Succeeded(result) {
		result = flush()
	}
	if err := clearHotKeys(s, t, servers, emptyWrite); err != nil && Succeeded(result) {
		return stage.Result{Err: err}
	}
	return result
}

// homesToFlush lists the client's database, or all that it could select.
func homesToFlush(routes Routes, req *protocol.Request) []*routing.Pool {
	if req.Command.Verb != verb.FlushAll || !routes.InForce(routes.Home) {
		return []*routing.Pool{routes.Home}
	}
	return routes.Table.Databases(routes.Home)
}

func storesToFlush(routes Routes, req *protocol.Request) (stores []routing.Place) {
	for _, routes.Home = range homesToFlush(routes, req) {
		stores = append(stores, routes.Stores()...)
	}
	return stores
}

// warnStages returns the steps with which the newest plan's stages follow a flush.
func warnStages(s PoolSession, t *Task, req *protocol.Request) (after []func(stage.Done)) {
	routes := s.Routes()
	for _, home := range homesToFlush(routes, req) {
		for _, reached := range home.Reach() {
			for _, st := range s.Stages(reached) {
				if watcher, ok := st.(stage.FlushWatcher); ok && routes.Obstacle() == "" {
					t.Await(func(done stage.Done) {
						watcher.BeforeFlush(func(step func(stage.Done)) {
							after = append(after, step)
							done(stage.Result{})
						})
					})
				}
				if s.Routes().View != routes.View {
					return warnStages(s, t, req)
				}
			}
		}
	}
	return after
}

// clearHotKeys has the stages drop what they keep of the hot keys that the servers
// own, whichever pool those are in.
func clearHotKeys(s PoolSession, t *Task, servers []routing.Place, emptyWrite EmptyWrite) (err *pool.Error) {
	flushed := map[routing.ServerID]bool{}
	for _, at := range servers {
		flushed[at.ID()] = true
	}
	view := s.Routes().View
	for _, result := range t.All(len(view.Plan.HotKeys), func(i int, done stage.Done) {
		hot := view.Plan.HotKeys[i]
		if holder := view.Table.Pool(hot.Pool); holder != nil {
			owner := routing.Place{Pool: holder, Server: holder.Place(hot.Key)}
			if wire := emptyWrite(hot.Key); wire != nil && flushed[owner.ID()] {
				s.RunAt(owner, wire, done)
				return
			}
		}
		done(stage.Result{})
	}) {
		err = cmp.Or(err, result.Err)
	}
	return err
}
