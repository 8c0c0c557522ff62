package commands

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var processStart = time.Now()

type infoSection struct {
	title  string
	fields []string
}

// info answers INFO. Nothing in it names an address, a path or a key.
func (c *Client) info(args [][]byte) Outcome {
	if !c.Idle() {
		return Wait
	}
	var wanted []string
	for _, arg := range args {
		wanted = append(wanted, strings.ToLower(string(arg)))
	}
	wants := func(name string) bool { return slices.Contains(wanted, name) }
	all := len(wanted) == 0 || wants("default") || wants("all") || wants("everything")
	return c.answerFromSurvey(true, func(servers serverFacts) []byte {
		var texts []string
		for _, section := range infoSections(servers) {
			if all || wants(strings.ToLower(section.title)) {
				texts = append(texts, "# "+section.title+"\r\n"+strings.Join(section.fields, "\r\n")+"\r\n")
			}
		}
		return c.spelling().text(nil, strings.Join(texts, "\r\n"))
	})
}

func infoSections(servers serverFacts) []infoSection {
	const day, mebibyte = 24 * time.Hour, 1 << 20
	uptime := time.Since(processStart)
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
			"redis_mode:standalone",
			"proxy_name:cacheproxy",
			fmt.Sprintf("uptime_in_seconds:%d", uptime/time.Second),
			fmt.Sprintf("uptime_in_days:%d", uptime/day),
		}},
		{"Memory", memory},
		{"Persistence", []string{"loading:0", "async_loading:0"}},
		{"Replication", []string{"role:master", "connected_slaves:0"}},
		{"Cluster", []string{"cluster_enabled:0"}},
	}
}

// CONFIG GET shows these parameters and no others: the proxy's own, which hold
// whatever the servers say, and a few harmless ones of a server.
var (
	ownParameters    = map[string]string{"databases": "1", "cluster-enabled": "no"}
	serverParameters = []string{"appendonly", "maxmemory", "maxmemory-policy", "save"}
)

func (c *Client) configGet(patterns [][]byte) Outcome {
	unwanted := func(name string) bool {
		return !slices.ContainsFunc(patterns, func(pattern []byte) bool {
			matches, _ := path.Match(strings.ToLower(string(pattern)), name)
			return matches
		})
	}
	var pairs []string
	for _, name := range slices.DeleteFunc(slices.Sorted(maps.Keys(ownParameters)), unwanted) {
		pairs = append(pairs, name, ownParameters[name])
	}
	reply := func() []byte { return appendBulks(c.spelling().pairs(nil, len(pairs)/2), pairs...) }

	asked := slices.DeleteFunc(slices.Clone(serverParameters), unwanted)
	if len(asked) == 0 {
		return c.answer(reply())
	}
	request := appendBulks(appendBulks(redcon.AppendArray(nil, 2+len(asked)), "CONFIG", "GET"), asked...)
	return c.alone(func() {
		c.reachableServer().Send(c.Client(), request, protocol.Single, func(result stage.Result) {
			if succeeded(result) {
				pairs = append(pairs, textsOf(scalarsOf(result.Reply))...)
				result.Reply = reply()
			}
			c.finish(result)
		})
	})
}

// commandSubcommands are all that COMMAND has, and each only reads.
var commandSubcommands = []string{"count", "docs", "getkeys", "getkeysandflags", "help", "info", "list"}

// describeCommands leaves COMMAND to a server, which knows its own version's.
func (c *Client) describeCommands(req *protocol.Request) Outcome {
	if len(req.Args) > 1 && !slices.Contains(commandSubcommands, strings.ToLower(string(req.Args[1]))) {
		return c.refuse(fmt.Sprintf("ERR unknown subcommand '%.128s'. Try COMMAND HELP.", req.Args[1]))
	}
	return c.forward(req, func(op *stage.Op, _ stage.Handler, done stage.Done) { c.reachableServer().Forward(op, done) })
}

// reachableServer prefers a server that is within reach.
func (c *Client) reachableServer() stage.Server {
	for _, at := range c.places() {
		if server := c.Env().Server(at.pool, at.index); server.Available() {
			return server
		}
	}
	return c.Env().Server(c.Home(), 0)
}
