package rediscmd

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/clustermode"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// These are all the ways in which a listener with cluster_mode differs.

// Clients fall back to a single address on these words.
const notACluster = "ERR This instance has cluster support disabled"

// planWait is how long a map waits for the leader to hear of the first proxies. A
// client may keep its first map for good, and it should not be of one proxy alone.
const planWait = time.Second

func (c *Client) clusterView() clustermode.View {
	return clustermode.ViewOf(c.Routes().Plan, c.Listener())
}

// byMode picks what a standalone server says, or a Cluster's node.
func (c *Client) byMode(standalone, cluster string) string {
	if c.Listener().ClusterMode {
		return cluster
	}
	return standalone
}

func (c *Client) mode() string { return c.byMode("standalone", "cluster") }

// redirection is how a proxy that is about to stop has clients fetch the map. Some would
// otherwise go on dialing it, and fail requests.
func (c *Client) redirection(req *protocol.Request) string {
	if len(req.Keys) > 0 && c.SendsAway() {
		if slot, address := c.clusterView().Successor(req.Keys[0]); address != "" {
			return fmt.Sprintf("MOVED %d %s", slot, address)
		}
	}
	return ""
}

func (c *Client) asking(*protocol.Request) stage.Result {
	if !c.Listener().ClusterMode {
		return command.Error(notACluster)
	}
	return command.OK
}

func (c *Client) cluster(req *protocol.Request) command.Outcome {
	if !c.Listener().ClusterMode {
		return c.refuse(notACluster)
	}
	if view := c.clusterView(); view.Planned {
		return c.Answer(c.describeCluster(view, req))
	}
	return c.Alone(req, func(t *command.Task, req *protocol.Request) stage.Result {
		t.WaitFor(planWait, func() bool { return c.clusterView().Planned })
		return c.describeCluster(c.clusterView(), req)
	})
}

func (c *Client) describeCluster(view clustermode.View, req *protocol.Request) stage.Result {
	version, subcommand, words := command.VersionOf(c), strings.ToLower(string(req.Args[1])), 2
	var reply []byte
	switch subcommand {
	case "slots":
		reply = view.Slots(version)
	case "shards":
		reply = view.Shards(version)
	case "nodes":
		reply = version.Text(nil, view.Nodes())
	case "info":
		reply = version.Text(nil, view.Info(!c.Routes().Detached))
	case "myid", "myshardid":
		reply = resp.AppendBulk(nil, view.ID())
	case "links":
		reply = resp.AppendArray(nil, 0)
	case "replicas", "slaves":
		reply, words = resp.AppendArray(nil, 0), 3
	case "keyslot":
		reply, words = resp.AppendInt(nil, int64(placement.Slot(req.Args[len(req.Args)-1]))), 3
	default:
		return command.Error(fmt.Sprintf("ERR 'cluster|%.128s' is not supported by this proxy: its nodes are proxies, and their slots hold no keys", subcommand))
	}
	if len(req.Args) != words {
		return command.Error("ERR wrong number of arguments for 'cluster|" + subcommand + "' command")
	}
	return command.Reply(reply)
}

// onOneNode is for a command whose answers a client adds up over all nodes. All but one
// answer as an empty server does, though they finish a scan that they have begun.
func onOneNode(serve serveFunc) serveFunc {
	return func(c *Client, req *protocol.Request) command.Outcome {
		if c.Listener().ClusterMode && !c.clusterView().ListsKeys() {
			switch which := req.Command.Verb; {
			case which == verb.Scan && string(req.Args[1]) == "0":
				return c.Answer(command.Reply([]byte("*2\r\n$1\r\n0\r\n*0\r\n")))
			case which == verb.Keys && c.Listener().Allows(config.AllowKeys):
				return c.Answer(command.Reply(resp.AppendArray(nil, 0)))
			case which == verb.DBSize:
				return c.Answer(command.Int(0))
			}
		}
		return serve(c, req)
	}
}

var libraryExists = regexp.MustCompile(`^-ERR Library '?(\w+)'? already exists\r\n$`)

// forgiveRepeats turns a server's refusal of a change to functions into a success, if
// it already has what was asked. A Cluster's client sends the change to every node,
// and each passes it to the same servers.
func (c *Client) forgiveRepeats(t *command.Task, req *protocol.Request, servers []routing.Place, results []stage.Result) {
	if !c.Listener().ClusterMode || !c.clusterView().HasPeers() {
		return
	}
	for i, result := range results {
		server, exists := c.Routes().Server(servers[i]), libraryExists.FindSubmatch(result.Reply)
		switch {
		case lacksLibrary(result):
			results[i] = command.OK
		case exists == nil:
		case req.Command.Verb == verb.FunctionRestore:
			if bytes.Equal(resp.Value(t.Ask(server, command.Array("FUNCTION", "DUMP")).Reply).Bytes(), req.Args[2]) {
				results[i] = command.OK
			}
		default:
			for _, library := range resp.Value(t.Ask(server, wireListCode).Reply).Items() {
				if bytes.Equal(library.Field("library_code").Bytes(), req.Args[len(req.Args)-1]) {
					results[i] = command.Reply(resp.AppendBulk(nil, exists[1]))
				}
			}
		}
	}
}
