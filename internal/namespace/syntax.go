package namespace

import (
	"bytes"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A memcached op is one command on one key.
type memcachedSyntax struct{}

func (memcachedSyntax) commands(op *stage.Op) []*protocol.Request {
	return []*protocol.Request{op.Parsed()}
}

func (memcachedSyntax) deletesOutright(command *protocol.Request) bool {
	return memcache.DeletesOutright(command)
}

func (memcachedSyntax) rename(r *request) (*stage.Op, func(stage.Result) stage.Result) {
	_, rule := r.pool.Namespaces.Of(r.op.Keys[0])
	stored := r.storedName(r.commands[0], r.op.Keys[0])
	return r.dialect.Divert(r.env, r.op, func([]byte) []byte { return stored }, rule.MaxTTL)
}

type redisSyntax struct{}

func (redisSyntax) commands(op *stage.Op) []*protocol.Request {
	if op.Prelude > 0 {
		return resp.Split(op.Wire)
	}
	return []*protocol.Request{op.Parsed()}
}

func (redisSyntax) deletesOutright(command *protocol.Request) bool {
	return !command.Command.Is(protocol.Lookup)
}

func (redisSyntax) rename(r *request) (*stage.Op, func(stage.Result) stage.Result) {
	op := r.op
	renamed := &stage.Op{Route: op.Route, Client: op.Client, Prelude: op.Prelude}
	for _, command := range r.commands {
		args := command.RenamedArgs(func(key []byte) []byte {
			renamed.Keys = append(renamed.Keys, r.storedName(command, key))
			return renamed.Keys[len(renamed.Keys)-1]
		})
		if args == nil {
			return nil, nil
		}
		// The usual write carries its own limit, so it needs no cap, and jitter spreads that too.
		if len(command.Keys) == 1 && command.Command.Is(protocol.Set) {
			if _, rule := r.pool.Namespaces.Of(command.Keys[0]); rule != nil {
				if limited := resp.LimitSet(args, rule.MaxTTL); limited != nil {
					args = limited
				}
			}
		}
		renamed.Wire = resp.AppendCommand(renamed.Wire, args...)
	}
	if op.Prelude == 0 {
		renamed = r.env.Derive(op, renamed.Wire)
	} else {
		renamed.Keys = r.withOtherKeys(renamed.Keys)
	}
	return renamed, func(result stage.Result) stage.Result {
		if result.Failed || op.Prelude > 0 || op.Command.Is(protocol.KeepsNames) {
			result.Reply = resp.RestoreNames(result.Reply, r.isRenamed)
		}
		return result
	}
}

// withOtherKeys adds those of a transaction's keys that its commands did not show: the
// watched ones, and those of commands that are not in the table.
func (r *request) withOtherKeys(stored [][]byte) [][]byte {
	for _, key := range r.op.Keys {
		if name, _ := r.pool.Namespaces.Of(key); name == nil {
			stored = append(stored, key)
		} else if version := r.versions[string(name)]; version != "" {
			stored = append(stored, r.pool.AppendStoredName(nil, key, version))
		}
	}
	slices.SortFunc(stored, bytes.Compare)
	return slices.CompactFunc(stored, bytes.Equal)
}
