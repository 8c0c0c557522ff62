package resp

import (
	"bytes"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// keySpec says where a command's keys are: a run of arguments, or wherever find
// says. find sets req.Keys, or rejects a form that the proxy cannot serve.
//
// A request too malformed to show its keys is forwarded with those it does
// show. It cannot run, and the server explains why in its own version's words.
type keySpec struct {
	first, last int // inclusive; a negative last counts from the end
	find        func(c *Codec, req *protocol.Request)
}

var (
	noKeys      = keySpec{first: 1, last: 0}
	oneKey      = keySpec{first: 1, last: 1}
	twoKeys     = keySpec{first: 1, last: 2}
	allKeys     = keySpec{first: 1, last: -1}
	allButLast  = keySpec{first: 1, last: -2}
	allButFirst = keySpec{first: 2, last: -1}
	secondArg   = keySpec{first: 2, last: 2}

	streamKeys = keySpec{find: findStreams}
	sortKeys   = keySpec{find: findSortKeys}
	copyKeys   = keySpec{find: findCopyKeys}
)

func (spec *keySpec) within(args [][]byte) [][]byte {
	end := spec.last + 1
	if spec.last < 0 {
		end += len(args)
	}
	return args[spec.first:end:end]
}

// setKeys makes the request's keys lead, then every step-th of args.
func (c *Codec) setKeys(req *protocol.Request, lead, args [][]byte, step int) {
	c.keys = append(c.keys[:0], lead...)
	for i := 0; i < len(args); i += step {
		c.keys = append(c.keys, args[i])
	}
	req.Keys = c.keys
}

// groupsOf is for arguments that come in groups led by a key, as MSET's do.
func groupsOf(size int) keySpec {
	return keySpec{find: func(c *Codec, req *protocol.Request) {
		if (len(req.Args)-1)%size != 0 {
			c.rejectArity(req)
			return
		}
		c.setKeys(req, nil, req.Args[1:], size)
	}}
}

// countedAt is for keys that follow their number, which is argument at.
func countedAt(at int) keySpec { return counted(0, at, 1) }

var (
	destinationAndCounted = counted(1, 2, 1)
	countedPairs          = counted(0, 1, 2)
)

func counted(leading, at, step int) keySpec {
	return keySpec{find: func(c *Codec, req *protocol.Request) {
		rest := req.Args[at+1:]
		count, ok := parseInt(req.Args[at])
		if !ok || count < 0 || count > int64(len(rest)/step) {
			count = 0
		}
		c.setKeys(req, req.Args[1:1+leading], rest[:int(count)*step], step)
	}}
}

// storeOptionFrom is for GEORADIUS and its kin, whose options begin at the
// given argument. Of several destinations the last one counts.
func storeOptionFrom(options int) keySpec {
	return keySpec{find: func(c *Codec, req *protocol.Request) {
		var destination [][]byte
		for i := options; i+1 < len(req.Args); i++ {
			if isOption(req.Args[i], "store") || isOption(req.Args[i], "storedist") {
				i++
				destination = req.Args[i : i+1]
			}
		}
		c.setKeys(req, req.Args[1:2], destination, 1)
	}}
}

// findStreams steps over the options of XREAD and XREADGROUP, where a group or
// a consumer may well be called "streams" or "block".
func findStreams(c *Codec, req *protocol.Request) {
	for i := 1; i < len(req.Args); i++ {
		switch option := req.Args[i]; {
		case isOption(option, "group"):
			i += 2
		case isOption(option, "block"):
			req.Action = protocol.Special
			i++
		case isOption(option, "streams"):
			if rest := req.Args[i+1:]; len(rest)%2 == 0 {
				c.setKeys(req, nil, rest[:len(rest)/2], 1)
			}
			return
		}
	}
}

// findSortKeys refuses a pattern with a star, for the server would take the
// keys it does not hold to be missing. Without a star no key is read.
func findSortKeys(c *Codec, req *protocol.Request) {
	var destination [][]byte
	for i := 2; i+1 < len(req.Args); i++ {
		switch option := req.Args[i]; {
		case isOption(option, "store"):
			i++
			destination = req.Args[i : i+1]
		case isOption(option, "by"), isOption(option, "get"):
			i++
			if bytes.IndexByte(req.Args[i], '*') >= 0 {
				c.reject(req, unsupported(req.Command.Name+" by/get pattern", "the keys it names may be on other servers"))
				return
			}
		}
	}
	c.setKeys(req, req.Args[1:2], destination, 1)
}

// isOption compares as Redis compares options, which is only up to a NUL:
// "BLOCK\x00x" blocks a connection just as well.
func isOption(arg []byte, word string) bool {
	if len(arg) > len(word) && arg[len(word)] == 0 {
		arg = arg[:len(word)]
	}
	return isWord(arg, word)
}
