package resp

import (
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// A client's number for a database need not be the server's, so a request that has one
// is special, and is never forwarded as it is.

const notAnInteger = "ERR value is not an integer or out of range"

func checkSelect(c *Codec, req *protocol.Request) {
	if _, ok := parseInt(req.Args[1]); !ok {
		c.reject(req, notAnInteger)
	}
}

func findCopyKeys(c *Codec, req *protocol.Request) {
	req.Keys = twoKeys.within(req.Args)
	for _, at := range databaseOptions(req.Args) {
		if _, ok := parseInt(req.Args[at+1]); !ok {
			c.reject(req, notAnInteger)
			return
		}
		req.Action = protocol.Special
	}
}

// databaseOptions returns where a COPY has the word DB, followed by another.
func databaseOptions(args [][]byte) (positions []int) {
	for i := 3; i+1 < len(args); i++ {
		if isOption(args[i], "db") {
			positions = append(positions, i)
			i++
		}
	}
	return positions
}

// DatabaseIn returns the number that a SELECT or a special COPY names.
func DatabaseIn(req *protocol.Request) int64 {
	at := 1
	if req.Command.Verb == verb.Copy {
		at += slices.Max(databaseOptions(req.Args)) // the last counts
	}
	number, _ := parseInt(req.Args[at])
	return number
}

// WithoutDatabase returns a special COPY as a plain one. It borrows from req.
func WithoutDatabase(req *protocol.Request) *protocol.Request {
	args := slices.Clone(req.Args)
	for _, at := range slices.Backward(databaseOptions(args)) {
		args = slices.Delete(args, at, at+2)
	}
	return &protocol.Request{Action: protocol.Forward, Command: req.Command, Args: args, Keys: req.Keys, Wire: AppendCommand(nil, args...)}
}
