package rediscmd

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// maxLabel bounds each thing that a client says about itself.
const maxLabel = 1024

// identity is what the handshake sets, and a client asks about its connection. It is
// no reason to intercept, so a handshake leaves a connection on the plain path.
type identity struct {
	number                        int64
	name, library, libraryVersion string
}

// hello changes nothing unless every option is good.
func (c *Client) hello(t *command.Task, req *protocol.Request) stage.Result {
	version, args := command.VersionOf(c), req.Args[1:]
	if len(args) > 0 {
		asked, err := strconv.ParseInt(string(args[0]), 10, 64)
		if err != nil {
			return command.Error("ERR Protocol version is not an integer or out of range")
		}
		if asked != 2 && asked != 3 {
			return command.Error("NOPROTO unsupported protocol version")
		}
		version, args = resp.Version(asked), args[1:]
	}
	var credentials [][]byte
	name := c.identity.name
	for len(args) > 0 {
		switch option := strings.ToLower(string(args[0])); {
		case option == "auth" && len(args) >= 3:
			credentials, args = args[1:3], args[3:]
		case option == "setname" && len(args) >= 2:
			if result := setLabel(&name, "Client names", args[1]); result.Failed {
				return result
			}
			args = args[2:]
		default:
			return command.Error(fmt.Sprintf("ERR Syntax error in HELLO option '%.128s'", args[0]))
		}
	}
	if credentials != nil && !c.logIn(t, req, string(credentials[0]), credentials[1]) {
		return command.Error(wrongPassword)
	}
	if c.access.anonymous {
		return command.Error(helloNotLoggedIn)
	}
	c.identity.name = name
	c.SetRESP3(version == 3)

	reply := resp.AppendBulk(version.Map(nil, 7), "server", "redis", "version", c.serverFacts(t, false).version, "proto")
	reply = resp.AppendBulk(resp.AppendInt(reply, int64(version)), "id")
	reply = resp.AppendBulk(resp.AppendInt(reply, c.id()), "mode", c.mode(), "role", "master", "modules")
	return command.Reply(resp.AppendArray(reply, 0))
}

func (c *Client) reset(*command.Task, *protocol.Request) stage.Result {
	c.Reset()
	c.SetRESP3(false)
	c.SetDatabase(0)
	return command.Reply([]byte("+RESET\r\n"))
}

// id is unique among the connections of this process.
func (c *Client) id() int64 {
	if c.identity.number == 0 {
		c.identity.number = c.shared.server.lastID.Add(1)
	}
	return c.identity.number
}

func (c *Client) clientID(*protocol.Request) stage.Result { return command.Int(c.id()) }

// clientInfo uses only fields that Redis has, since go-redis fails on any other.
func (c *Client) clientInfo(*protocol.Request) stage.Result {
	version, i := command.VersionOf(c), &c.identity
	return command.Reply(version.Text(nil, fmt.Sprintf("id=%d addr=%s name=%s db=%d cmd=client|info user=%s resp=%d lib-name=%s lib-ver=%s\n",
		c.id(), c.Peer(), i.name, c.Database(), c.access.user(), version, i.library, i.libraryVersion)))
}

// Name is what the client has called itself, or empty.
func (c *Client) Name() string { return c.identity.name }

func (c *Client) getName(*protocol.Request) stage.Result {
	if c.identity.name == "" {
		return command.Reply(command.VersionOf(c).Null(nil))
	}
	return command.Reply(resp.AppendBulk(nil, c.identity.name))
}

func (c *Client) setName(req *protocol.Request) stage.Result {
	return setLabel(&c.identity.name, "Client names", req.Args[2])
}

func (c *Client) setInfo(req *protocol.Request) stage.Result {
	switch attribute := strings.ToLower(string(req.Args[2])); attribute {
	case "lib-name":
		return setLabel(&c.identity.library, attribute, req.Args[3])
	case "lib-ver":
		return setLabel(&c.identity.libraryVersion, attribute, req.Args[3])
	}
	return command.Error(fmt.Sprintf("ERR Unrecognized option '%.128s'", req.Args[2]))
}

// setLabel keeps CLIENT INFO one line of fields that spaces divide.
func setLabel(label *string, what string, value []byte) stage.Result {
	switch {
	case len(value) > maxLabel:
		return command.Error(fmt.Sprintf("ERR %s cannot be longer than %d bytes.", what, maxLabel))
	case slices.ContainsFunc(value, func(char byte) bool { return char < '!' || char > '~' }):
		return command.Error("ERR " + what + " cannot contain spaces, newlines or special characters.")
	}
	*label = string(value)
	return command.OK
}
