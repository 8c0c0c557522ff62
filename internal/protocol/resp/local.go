package resp

import "github.com/cacheproxy/cacheproxy/internal/protocol"

func rejectWith(message string) handler {
	return func(c *Codec, req *protocol.Request) { c.reject(req, message) }
}

func ping(c *Codec, req *protocol.Request) {
	switch len(req.Args) {
	case 1:
		c.answer(req, append(c.reply[:0], "+PONG\r\n"...))
	case 2:
		echo(c, req)
	default:
		c.rejectArity(req)
	}
}

func echo(c *Codec, req *protocol.Request) {
	c.answer(req, AppendBulk(c.reply[:0], req.Args[1]))
}

func agree(c *Codec, req *protocol.Request) { c.answer(req, append(c.reply[:0], "+OK\r\n"...)) }

func quit(c *Codec, req *protocol.Request) {
	agree(c, req)
	req.Action = protocol.Close
}

func selectDatabase(c *Codec, req *protocol.Request) {
	if !c.rejectDatabase(req, req.Args[1]) {
		agree(c, req)
	}
}

// rejectDatabase rejects req as a server with one database would, unless
// number is 0, and says whether it did.
func (c *Codec) rejectDatabase(req *protocol.Request, number []byte) bool {
	switch database, ok := parseInt(number); {
	case !ok:
		c.reject(req, "ERR value is not an integer or out of range")
	case database != 0:
		c.reject(req, "ERR DB index is out of range")
	}
	return req.Rejected
}

// dropHTTP hangs up before the body of a request that a web page made a browser
// send can run as inline commands.
func dropHTTP(_ *Codec, req *protocol.Request) {
	req.Action, req.Wire, req.Rejected = protocol.Close, nil, true
	req.Cause = "an HTTP request reached a Redis listener"
}
