package commands

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// maxLabel bounds each thing that a client says about itself.
const maxLabel = 1024

// identity serves the handshake, and what a client asks about its connection
// and its server. It never intercepts, so a handshake leaves a connection on the
// plain path.
type identity struct {
	stateless
	number                        int64
	name, library, libraryVersion string
}

func (i *identity) handle(c *Client, req *protocol.Request) Outcome {
	if req.Action != protocol.Special {
		return Pass
	}
	switch req.Command.Name {
	case "hello":
		return i.hello(c, req.Args[1:])
	case "reset":
		if !c.Idle() {
			return Wait
		}
		c.Reset()
		c.SetRESP3(false)
		return c.answer(redcon.AppendString(nil, "RESET"))
	case "client|id":
		return c.answer(redcon.AppendInt(nil, i.id(c)))
	case "client|getname":
		if i.name == "" {
			return c.answer(c.spelling().null(nil))
		}
		return c.answer(redcon.AppendBulkString(nil, i.name))
	case "client|setname":
		return c.setLabel(&i.name, "Client names", req.Args[2])
	case "client|setinfo":
		return i.setInfo(c, req.Args[2], req.Args[3])
	case "client|info":
		return c.answer(c.spelling().text(nil, i.describe(c)))
	case "info":
		return c.info(req.Args[1:])
	case "config|get":
		return c.configGet(req.Args[2:])
	case "command":
		return c.describeCommands(req)
	case "role":
		reply := redcon.AppendBulkString(redcon.AppendArray(nil, 3), "master")
		return c.answer(redcon.AppendArray(redcon.AppendInt(reply, 0), 0))
	case "time":
		now := time.Now()
		reply := redcon.AppendBulkInt(redcon.AppendArray(nil, 2), now.Unix())
		return c.answer(redcon.AppendBulkInt(reply, int64(now.Nanosecond())/int64(time.Microsecond)))
	}
	return Pass
}

func (i *identity) reset(*Client) { i.name = "" }

// id is unique among the connections of this process.
func (i *identity) id(c *Client) int64 {
	if i.number == 0 {
		i.number = c.shared.server.lastID.Add(1)
	}
	return i.number
}

// hello changes nothing unless every option is good.
func (i *identity) hello(c *Client, args [][]byte) Outcome {
	if !c.Idle() {
		return Wait
	}
	resp3 := c.Client().RESP3
	if len(args) > 0 {
		version, err := strconv.ParseInt(string(args[0]), 10, 64)
		if err != nil {
			return c.refuse("ERR Protocol version is not an integer or out of range")
		}
		if version != 2 && version != 3 {
			return c.refuse("NOPROTO unsupported protocol version")
		}
		resp3, args = version == 3, args[1:]
	}
	var credentials [][]byte
	name := i.name
	for len(args) > 0 {
		switch option := strings.ToLower(string(args[0])); {
		case option == "auth" && len(args) >= 3:
			credentials, args = args[1:3], args[3:]
		case option == "setname" && len(args) >= 2:
			if refusal := checkLabel("Client names", args[1]); refusal != "" {
				return c.refuse(refusal)
			}
			name, args = string(args[1]), args[2:]
		default:
			return c.refuse(fmt.Sprintf("ERR Syntax error in HELLO option '%.128s'", args[0]))
		}
	}
	var delay time.Duration
	if credentials != nil {
		var right bool
		if right, delay = c.access.login(c, credentials[0], credentials[1]); !right {
			return c.access.turnDown(c, delay)
		}
	}
	if c.access.stranger {
		return c.refuse(helloNotLoggedIn)
	}
	i.name = name
	c.SetRESP3(resp3)
	greet := func(servers serverFacts) []byte { return i.greeting(c, servers.version) }
	if delay > 0 {
		return c.access.holdBack(c, delay, func() { c.pollSurvey(c.surveyAnswer(false, greet)) })
	}
	return c.answerFromSurvey(false, greet)
}

func (i *identity) greeting(c *Client, version string) []byte {
	in := c.spelling()
	reply := appendBulks(in.pairs(nil, 7), "server", "redis", "version", version, "proto")
	reply = appendBulks(redcon.AppendInt(reply, int64(in)), "id")
	reply = appendBulks(redcon.AppendInt(reply, i.id(c)), "mode", "standalone", "role", "master", "modules")
	return redcon.AppendArray(reply, 0)
}

func (i *identity) setInfo(c *Client, attribute, value []byte) Outcome {
	switch name := string(bytes.ToLower(attribute)); name {
	case "lib-name":
		return c.setLabel(&i.library, name, value)
	case "lib-ver":
		return c.setLabel(&i.libraryVersion, name, value)
	}
	return c.refuse(fmt.Sprintf("ERR Unrecognized option '%.128s'", attribute))
}

func (c *Client) setLabel(label *string, what string, value []byte) Outcome {
	if refusal := checkLabel(what, value); refusal != "" {
		return c.refuse(refusal)
	}
	*label = string(value)
	return c.ok()
}

// checkLabel keeps CLIENT INFO one line of fields that spaces divide.
func checkLabel(what string, value []byte) (refusal string) {
	switch {
	case len(value) > maxLabel:
		return fmt.Sprintf("ERR %s cannot be longer than %d bytes.", what, maxLabel)
	case slices.ContainsFunc(value, func(char byte) bool { return char < '!' || char > '~' }):
		return "ERR " + what + " cannot contain spaces, newlines or special characters."
	}
	return ""
}

// describe uses only fields that Redis has, since go-redis fails on any other.
func (i *identity) describe(c *Client) string {
	return fmt.Sprintf("id=%d addr=%s name=%s db=0 cmd=client|info user=%s resp=%d lib-name=%s lib-ver=%s\n",
		i.id(c), c.Peer(), i.name, c.access.user(), c.spelling(), i.library, i.libraryVersion)
}
