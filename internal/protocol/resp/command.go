package resp

import (
	"bytes"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
)

// command is a row of the table. It has subcommands, or a handler that answers
// in the proxy, or else it is forwarded to the server that owns its keys.
type command struct {
	protocol.Command

	// arity counts the name too. As in Redis, a negative one is a minimum.
	arity int

	keys        keySpec
	expiry      expirySpec
	handler     handler
	subcommands []command

	// action is Forward or Special.
	action protocol.Action
}

type handler func(c *Codec, req *protocol.Request)

func routed(name string, arity int, keys keySpec, traits protocol.Traits) command {
	return command{Command: protocol.Command{Name: name, Traits: traits}, arity: arity, keys: keys, action: protocol.Forward}
}

func special(name string, arity int, v verb.ID) command { return keyed(name, arity, v, noKeys, read) }

// keyed is special, with keys.
func keyed(name string, arity int, v verb.ID, keys keySpec, traits protocol.Traits) command {
	cmd := routed(name, arity, keys, traits).as(v)
	cmd.action = protocol.Special
	return cmd
}

func local(name string, arity int, handler handler) command {
	return command{Command: protocol.Command{Name: name}, arity: arity, handler: handler}
}

// container groups subcommands, which are named as Redis does: "object|freq".
func container(name string, subcommands ...command) command {
	return command{Command: protocol.Command{Name: name}, arity: -2, subcommands: subcommands}
}

// refused returns a row for each of the space-separated names.
func refused(reason, names string) []command {
	var rows []command
	for name := range strings.FieldsSeq(names) {
		rows = append(rows, local(name, -1, rejectWith(unsupported(name, reason))))
	}
	return rows
}

func (cmd command) as(v verb.ID) command {
	cmd.Verb = v
	return cmd
}

func (cmd command) splitBy(split protocol.Split) command {
	cmd.Split = split
	if split == protocol.SplitItems {
		cmd.Shape = protocol.Items
	}
	return cmd
}

func (cmd command) cacheTTL(expiry expirySpec) command {
	cmd.Traits, cmd.expiry = cmd.Traits|protocol.CacheTTL, expiry
	return cmd
}

func (cmd *command) accepts(args int) bool { return acceptsArity(cmd.arity, args) }

func acceptsArity(arity, args int) bool { return args == arity || arity < 0 && args >= -arity }

func (cmd *command) subcommand(word []byte) *command {
	for i := range cmd.subcommands {
		if sub := &cmd.subcommands[i]; isWord(word, sub.Name[len(cmd.Name)+len("|"):]) {
			return sub
		}
	}
	return nil
}

// classify decides what becomes of a request whose Args and Wire are set.
func (c *Codec) classify(req *protocol.Request) {
	args := req.Args
	cmd := lookUp(args[0])
	if cmd == nil {
		rejectUnknown(c, req)
		return
	}
	if cmd.subcommands != nil && len(args) > 1 {
		sub := cmd.subcommand(args[1])
		if sub == nil {
			c.rejectUnlisted(req, "ERR unknown subcommand '"+excerpt(args[1], maxExcerpt)+
				"'. Try "+strings.ToUpper(cmd.Name)+" HELP.")
			req.Unlisted = cmd.learnsSubcommands()
			return
		}
		cmd = sub
	}
	req.Command = &cmd.Command

	switch {
	case !cmd.accepts(len(args)):
		c.rejectArity(req)
	case cmd.handler != nil:
		cmd.handler(c, req)
	default:
		req.Action = cmd.action
		if cmd.keys.find != nil {
			cmd.keys.find(c, req)
		} else {
			req.Keys = cmd.keys.within(args)
		}
	}
}

func (c *Codec) rejectArity(req *protocol.Request) {
	c.reject(req, "ERR wrong number of arguments for '"+req.Command.Name+"' command")
}

// maxExcerpt is how much of a request Redis quotes in an error.
const maxExcerpt = 128

func rejectUnknown(c *Codec, req *protocol.Request) {
	quoted := ""
	for _, arg := range req.Args[1:] {
		if len(quoted) >= maxExcerpt {
			break
		}
		quoted += "'" + excerpt(arg, maxExcerpt-len(quoted)) + "' "
	}
	c.rejectUnlisted(req, "ERR unknown command '"+excerpt(req.Args[0], maxExcerpt)+"', with args beginning with: "+quoted)
}

func (c *Codec) rejectUnlisted(req *protocol.Request, message string) {
	wire := req.Wire
	c.reject(req, message)
	req.Wire, req.Unlisted = wire, true
}

// excerpt cuts arg at limit bytes or, as Redis's printf does, at a NUL.
func excerpt(arg []byte, limit int) string {
	text, _, _ := bytes.Cut(arg[:min(len(arg), limit)], []byte{0})
	return string(text)
}

func unsupported(what, reason string) string {
	return "ERR '" + what + "' is not supported by this proxy: " + reason
}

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

// dropHTTP hangs up before the body of a request that a web page made a browser
// send can run as inline commands.
func dropHTTP(_ *Codec, req *protocol.Request) {
	req.Action, req.Wire, req.Rejected = protocol.Close, nil, true
	req.Cause = "an HTTP request reached a Redis listener"
}
