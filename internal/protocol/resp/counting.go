package resp

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// CountingOf says what a command needs of a split counter and, if a part will do, what it adds.
func CountingOf(req *protocol.Request) (need protocol.Counting, step int64) {
	if req.Prelude > 0 {
		return protocol.NeedsWhole, 0
	}
	switch name := req.Command.Name; name {
	case "get", "mget":
		return protocol.NeedsSum, 0
	case "exists", "type", "touch", "ttl", "pttl", "expiretime", "pexpiretime", "setnx":
		return protocol.NeedsNothing, 0
	case "incr":
		return protocol.NeedsPart, 1
	case "decr":
		return protocol.NeedsPart, -1
	case "incrby", "decrby":
		step, ok := parseInt(req.Args[2])
		switch {
		case !ok:
			return protocol.NeedsNothing, 0 // the server refuses it
		case step > protocol.MaxPartStep || step < -protocol.MaxPartStep:
			return protocol.NeedsNumber, 0
		case name == "decrby":
			step = -step
		}
		return protocol.NeedsPart, step
	}
	return protocol.NeedsWhole, 0
}
