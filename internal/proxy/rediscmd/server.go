package rediscmd

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// These are what a client asks about the one server that the proxy appears to be.

func (c *Client) role(*protocol.Request) stage.Result {
	reply := resp.AppendBulk(resp.AppendArray(nil, 3), "master")
	return command.Reply(resp.AppendArray(resp.AppendInt(reply, 0), 0))
}

func (c *Client) time(*protocol.Request) stage.Result {
	now := time.Now()
	return command.Reply(command.Array(strconv.FormatInt(now.Unix(), 10), strconv.Itoa(now.Nanosecond()/int(time.Microsecond))))
}

// info answers INFO. Nothing in it names an address, a path or a key.
func (c *Client) info(t *command.Task, req *protocol.Request) stage.Result {
	wants := func(name string) bool {
		return slices.ContainsFunc(req.Args[1:], func(arg []byte) bool { return strings.EqualFold(string(arg), name) })
	}
	all := len(req.Args) == 1 || wants("default") || wants("all") || wants("everything")
	var texts []string
	for _, section := range c.infoSections(c.serverFacts(t, true)) {
		if all || wants(section.title) {
			texts = append(texts, "# "+section.title+"\r\n"+strings.Join(section.fields, "\r\n")+"\r\n")
		}
	}
	return command.Reply(command.VersionOf(c).Text(nil, strings.Join(texts, "\r\n")))
}

type infoSection struct {
	title  string
	fields []string
}

func (c *Client) infoSections(servers serverFacts) []infoSection {
	const day, mebibyte = 24 * time.Hour, 1 << 20
	uptime := netloop.Clock()
	memory := []string{
		fmt.Sprintf("used_memory:%d", servers.usedMemory),
		fmt.Sprintf("used_memory_human:%.2fM", float64(servers.usedMemory)/mebibyte),
		fmt.Sprintf("used_memory_peak:%d", servers.peakMemory),
		fmt.Sprintf("used_memory_peak_human:%.2fM", float64(servers.peakMemory)/mebibyte),
	}
	if servers.evictionPolicy != "" {
		memory = append(memory, "maxmemory_policy:"+servers.evictionPolicy)
	}
	return []infoSection{
		{"Server", []string{
			"redis_version:" + servers.version,
			"redis_mode:" + c.mode(),
			"proxy_name:cacheproxy",
			fmt.Sprintf("uptime_in_seconds:%d", uptime/time.Second),
			fmt.Sprintf("uptime_in_days:%d", uptime/day),
		}},
		{"Memory", memory},
		{"Persistence", []string{"loading:0", "async_loading:0"}},
		{"Replication", []string{"role:master", "connected_slaves:0"}},
		{"Cluster", []string{"cluster_enabled:" + c.byMode("0", "1")}},
	}
}

// CONFIG GET shows these parameters and no others: the proxy's own, which hold
// whatever the servers say, and a few harmless ones of a server.
var serverParameters = []string{"appendonly", "maxmemory", "maxmemory-policy", "save"}

func (c *Client) configGet(req *protocol.Request) command.Outcome {
	unwanted := func(name string) bool {
		return !slices.ContainsFunc(req.Args[2:], func(pattern []byte) bool {
			matches, _ := path.Match(strings.ToLower(string(pattern)), name)
			return matches
		})
	}
	var own []string
	ownParameters := map[string]string{"databases": strconv.Itoa(c.databases()), "cluster-enabled": c.byMode("no", "yes")}
	for _, name := range slices.DeleteFunc(slices.Sorted(maps.Keys(ownParameters)), unwanted) {
		own = append(own, name, ownParameters[name])
	}
	reply := func(pairs []string) stage.Result {
		return command.Reply(resp.AppendBulk(command.VersionOf(c).Map(nil, len(pairs)/2), pairs...))
	}
	asked := slices.DeleteFunc(slices.Clone(serverParameters), unwanted)
	if len(asked) == 0 {
		return c.Answer(reply(own))
	}
	return c.Alone(req, func(t *command.Task, _ *protocol.Request) stage.Result {
		result := t.Ask(c.reachableServer(), command.Array(append([]string{"CONFIG", "GET"}, asked...)...))
		if !command.Succeeded(result) {
			return result
		}
		return reply(append(own, command.Texts(resp.Value(result.Reply).Words())...))
	})
}

// commandSubcommands are all that COMMAND has, and each only reads.
var commandSubcommands = []string{"count", "docs", "getkeys", "getkeysandflags", "help", "info", "list"}

// describeCommands leaves COMMAND to a server, which knows its own version's.
func (c *Client) describeCommands(req *protocol.Request) command.Outcome {
	if len(req.Args) > 1 && !slices.Contains(commandSubcommands, strings.ToLower(string(req.Args[1]))) {
		return c.refuse(fmt.Sprintf("ERR unknown subcommand '%.128s'. Try COMMAND HELP.", req.Args[1]))
	}
	return c.Forward(req, func(op *stage.Op, _ stage.Handler, done stage.Done) { c.reachableServer().Forward(op, done) })
}

// reachableServer prefers a server that is within reach.
func (c *Client) reachableServer() stage.Server {
	routes := c.Routes()
	for _, at := range routes.Places() {
		if server := routes.Server(at); server.Available() {
			return server
		}
	}
	return routes.Env.Server(routes.Home, 0)
}
