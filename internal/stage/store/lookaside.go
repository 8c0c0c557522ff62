package store

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// LookAside reads clients' ops as the steps of a look-aside cache: a miss, the fill
// that follows it, and the writes that come between.
type LookAside interface {
	// Missed returns the keys that a reply, which is no error, leaves its reader to load.
	Missed(env stage.Env, op *stage.Op, reply []byte) [][]byte
	// Changes lists what an op does to its keys, in order.
	Changes(env stage.Env, op *stage.Op) []Change
	// Withhold runs an op without its fills of the dropped keys. One that Stores is
	// answered as usual and leaves its key absent. One that Adds is answered as if the
	// key were taken, and changes nothing.
	Withhold(on Chain, dropped func(key []byte) bool, done stage.Done)
	// Fetch is Dialect.Get for an event loop.
	Fetch(key []byte) Request
}

// A Change is what a write does to one key.
type Change struct {
	Key    []byte
	Effect protocol.Effect
	Value  []byte // if the effect Fills
}

func (memcached) Fetch(key []byte) Request { return meta(metaVersioned, "mg", key, " v c") }

func metaVersioned(reply []byte) Reply {
	r := metaItem(reply)
	if r.Outcome == Found && r.Token == 0 {
		return Reply{Outcome: Unexpected, Err: ErrNoTokens}
	}
	return r
}

func (memcached) Missed(_ stage.Env, op *stage.Op, reply []byte) [][]byte {
	if !op.Command.Is(protocol.Lookup) {
		return nil
	}
	return memcache.Missed(op.Parsed(), reply)
}

func (memcached) Changes(_ stage.Env, op *stage.Op) []Change {
	if !op.Command.Is(protocol.Write) {
		return nil
	}
	effect, value := memcache.EffectOf(op.Parsed())
	return []Change{{op.Keys[0], effect, value}}
}

func (memcached) Withhold(on Chain, _ func([]byte) bool, done stage.Done) {
	if effect, _ := memcache.EffectOf(on.Op.Parsed()); effect == protocol.Adds {
		done(stage.Result{Reply: memcache.Refusal(on.Op.Parsed())})
		return
	}
	on.Next.Handle(on.Env.Derive(on.Op, memcache.Withhold(on.Op.Parsed())), done)
}

func (r redis) Fetch(key []byte) Request { return r.Get(key) }

// commandsOf returns the op, or the commands of a transaction. Those that the tables do
// not list have no Command.
func commandsOf(env stage.Env, op *stage.Op) (commands []*stage.Op) {
	if op.Prelude == 0 {
		return []*stage.Op{op}
	}
	for _, wire := range resp.Queued(op.Wire) {
		commands = append(commands, env.Derive(op, wire))
	}
	return commands
}

func (redis) Missed(env stage.Env, op *stage.Op, reply []byte) (keys [][]byte) {
	if op.Prelude == 0 {
		return resp.Missed(op.Parsed(), reply)
	}
	replies := resp.Value(reply).Items()
	for i, command := range commandsOf(env, op) {
		if command.Command != nil && i < len(replies) {
			keys = append(keys, resp.Missed(command.Parsed(), replies[i])...)
		}
	}
	return keys
}

func (redis) Changes(env stage.Env, op *stage.Op) (changes []Change) {
	unlisted := false
	for _, command := range commandsOf(env, op) {
		if command.Command == nil && !unlisted && op.Command.Is(protocol.Write) { // it may write any of the transaction's keys
			for _, key := range op.Keys {
				changes = append(changes, Change{Key: key})
			}
			unlisted = true
		}
		effect, values := effectOf(command)
		for i, key := range command.Keys {
			if changes = append(changes, Change{Key: key, Effect: effect}); effect.Fills() {
				changes[len(changes)-1].Value = values[i]
			}
		}
	}
	return changes
}

func effectOf(command *stage.Op) (protocol.Effect, [][]byte) {
	if command.Command == nil || !command.Command.Is(protocol.Write) {
		return protocol.Keeps, nil
	}
	return resp.EffectOf(command.Parsed())
}

func refusalOf(command *stage.Op) []byte {
	if command.Client.RESP3 {
		return resp.Refusal(command.Parsed(), 3)
	}
	return resp.Refusal(command.Parsed(), 2)
}

func (redis) Withhold(on Chain, dropped func([]byte) bool, done stage.Done) {
	if on.Op.Prelude > 0 {
		withholdQueued(on, dropped, done)
		return
	}
	if effect, _ := effectOf(on.Op); effect == protocol.Adds {
		done(stage.Result{Reply: refusalOf(on.Op)})
		return
	}
	commands, reply := resp.Withhold(on.Op.Parsed(), dropped)
	on.Next.Handle(on.Env.Derive(on.Op, commands[0]), func(result stage.Result) {
		switch {
		case result.Err != nil || result.Failed:
			done(result)
		case len(commands) > 1:
			on.Next.Handle(on.Env.Derive(on.Op, commands[1]), done)
		case reply != nil:
			done(stage.Result{Reply: reply})
		default:
			done(result)
		}
	})
}

// withholdQueued deletes the dropped keys at the transaction's end, so that its other
// commands draw the replies that they would have.
func withholdQueued(on Chain, dropped func([]byte) bool, done stage.Done) {
	commands, op := commandsOf(on.Env, on.Op), *on.Op
	refusals, deletion := make([][]byte, len(commands)), [][]byte{[]byte("DEL")}
	op.Wire = resp.AppendCommand(nil, "MULTI")
	for i, command := range commands {
		effect, _ := effectOf(command)
		if effect == protocol.Adds && slices.ContainsFunc(command.Keys, dropped) {
			op.Wire, refusals[i] = append(op.Wire, respCodec.Heartbeat()...), refusalOf(command)
			continue
		}
		op.Wire = append(op.Wire, command.Wire...)
		for _, key := range command.Keys {
			if effect == protocol.Stores && dropped(key) {
				deletion = append(deletion, key)
			}
		}
	}
	if len(deletion) > 1 {
		op.Wire = resp.AppendCommand(op.Wire, deletion...)
		op.Prelude++
	}
	op.Wire = resp.AppendCommand(op.Wire, "EXEC")
	on.Next.Handle(&op, func(result stage.Result) {
		if replies := resp.Value(result.Reply).Items(); result.Err == nil && len(replies) >= len(commands) {
			result.Reply = resp.AppendArray(nil, len(commands))
			for i, refusal := range refusals {
				if refusal == nil {
					refusal = replies[i]
				}
				result.Reply = append(result.Reply, refusal...)
			}
		}
		done(result)
	})
}
