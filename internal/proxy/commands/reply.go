package commands

import (
	"bytes"
	"slices"
	"strconv"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var replyOK = redcon.AppendOK(nil)

// ok answers a RESP command that has nothing to say.
func (c *Client) ok() Outcome { return c.answer(replyOK) }

func (c *Client) answer(reply []byte) Outcome {
	c.Answer(reply)
	return Done
}

// refuse answers with a RESP error, which starts with its code, such as ERR.
func (c *Client) refuse(message string) Outcome {
	c.Refuse(redcon.AppendError(nil, message))
	return Done
}

// forward routes a request, so that it pipelines like a plain one.
func (c *Client) forward(req *protocol.Request, via Via) Outcome {
	if c.tracking.forward(c, req, via) {
		return Done
	}
	return Wait
}

// alone gives a command the session to itself: start runs once nothing is in
// flight, and must lead to finish.
func (c *Client) alone(start func()) Outcome {
	if !c.Idle() {
		return Wait
	}
	c.Suspend()
	start()
	return Done
}

// finish answers a command that ran alone.
func (c *Client) finish(result stage.Result) {
	if succeeded(result) {
		c.Answer(result.Reply)
	} else {
		c.Refuse(c.replyOf(result))
	}
	c.Resume()
}

// replyOf turns a failure into an error reply.
func (c *Client) replyOf(result stage.Result) []byte {
	if result.Err != nil {
		return c.Codec().AppendError(nil, protocol.ServerError, result.Err.Message)
	}
	return result.Reply
}

func succeeded(result stage.Result) bool { return result.Err == nil && !result.Failed }

// worstOf returns the first failure, or else the first result.
func worstOf(results []stage.Result) stage.Result {
	return results[max(0, slices.IndexFunc(results, func(r stage.Result) bool { return !succeeded(r) }))]
}

func retained(result stage.Result) *stage.Result {
	result.Reply = bytes.Clone(result.Reply)
	return &result
}

// The functions below read whole RESP values, whose framing the pool has checked.

var scanner = resp.NewCodec(protocol.Limits{})

// elementsOf cuts an array or a push into its elements. Any other value has none.
func elementsOf(value []byte) (elements [][]byte) {
	head, rest, _ := bytes.Cut(value, []byte("\n"))
	if len(head) == 0 || head[0] != '*' && head[0] != '>' {
		return nil
	}
	for len(rest) > 0 {
		var exchange protocol.Exchange
		size, done, _ := scanner.Scan(&exchange, rest)
		if !done {
			break
		}
		elements, rest = append(elements, rest[:size]), rest[size:]
	}
	return elements
}

// itemsOf is elementsOf for an array that must have count. If not, each is an error.
func itemsOf(array []byte, count int) [][]byte {
	if items := elementsOf(array); len(items) == count {
		return items
	}
	return slices.Repeat([][]byte{redcon.AppendError(nil, "ERR a server's reply to EXEC does not fit the transaction")}, count)
}

// fieldOf looks a name up in a RESP2 map. It returns nil if that is not there.
func fieldOf(value []byte, name string) []byte {
	for pair := range slices.Chunk(elementsOf(value), 2) {
		if len(pair) == 2 && string(scalarOf(pair[0])) == name {
			return pair[1]
		}
	}
	return nil
}

// scalarOf returns the text of a string, number or error.
func scalarOf(value []byte) []byte {
	if len(value) == 0 {
		return nil
	}
	line, rest, _ := bytes.Cut(value[1:], []byte("\r\n"))
	if value[0] == '$' {
		return bytes.TrimSuffix(rest, []byte("\r\n"))
	}
	return line
}

func scalarsOf(array []byte) [][]byte {
	words := elementsOf(array)
	for i, word := range words {
		words[i] = scalarOf(word)
	}
	return words
}

func numberOf(value []byte) int64 {
	number, _ := strconv.ParseInt(string(scalarOf(value)), 10, 64)
	return number
}

func isNull(value []byte) bool {
	switch string(value) {
	case "*-1\r\n", "$-1\r\n", "_\r\n":
		return true
	}
	return false
}

// bulkArray spells a request, or a reply that lists names.
func bulkArray[Word string | []byte](words ...Word) []byte { return resp.AppendCommand(nil, words...) }
