package push

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Publish sends a PUBLISH or SPUBLISH past the stages, since a channel is no key.
// Its server knows every pattern too, so its count is the whole fleet's.
func (p *PubSub) Publish(args [][]byte, done stage.Done) {
	routes := p.client.Routes()
	at := routes.Locate(args[1])
	if routes.OutOfService(at) { // subscribers do not listen there
		done(stage.Result{Err: errOutOfService(at)})
		return
	}
	wire := command.Array(args[0], []byte(serverChannel(string(args[1]), at)), args[2])
	routes.Server(at).Send(p.client.Client(), wire, protocol.Single, done)
}

// question is a PUBSUB request, with channels as a server knows them.
func question(req *protocol.Request, channels []string, at routing.Place) []byte {
	words := []string{"PUBSUB", string(req.Args[1])}
	for _, channel := range channels {
		words = append(words, serverChannel(channel, at))
	}
	return command.Array(words...)
}

// ListChannels serves PUBSUB CHANNELS and SHARDCHANNELS.
func (p *PubSub) ListChannels(t *command.Task, req *protocol.Request) stage.Result {
	servers := p.client.Routes().InService()
	replies, failure := command.Values(t.AskEach(servers, func(i int) []byte { return question(req, command.Texts(req.Args[2:]), servers[i]) }))
	if failure != nil {
		return *failure
	}
	var channels []string
	for i, reply := range replies {
		for _, name := range reply.Items() {
			if channel := clientChannel(name.Text(), servers[i]); p.client.mayHear(channel, nil) {
				channels = append(channels, channel)
			}
		}
	}
	slices.Sort(channels)
	return command.Reply(command.Array(slices.Compact(channels)...))
}

// CountSubscribers asks each channel's own server, where all its subscribers are.
func (p *PubSub) CountSubscribers(t *command.Task, req *protocol.Request) stage.Result {
	routes, channels, shares := p.client.Routes(), command.Texts(req.Args[2:]), map[routing.Place][]string{}
	for _, channel := range channels {
		at := routes.Locate([]byte(channel))
		shares[at] = append(shares[at], channel)
	}
	servers := slices.Collect(maps.Keys(shares))
	replies, failure := command.Values(t.AskEach(servers, func(i int) []byte { return question(req, shares[servers[i]], servers[i]) }))
	if failure != nil {
		return *failure
	}
	counts := map[string]int64{}
	for i, reply := range replies {
		fields := reply.Fields()
		for _, channel := range shares[servers[i]] {
			counts[channel] = fields[serverChannel(channel, servers[i])].Int()
		}
	}
	merged := resp.AppendArray(nil, 2*len(channels))
	for _, channel := range channels {
		merged = resp.AppendInt(resp.AppendBulk(merged, channel), counts[channel])
	}
	return command.Reply(merged)
}

// CountPatterns takes the highest count, since each pattern is on every server.
func (p *PubSub) CountPatterns(t *command.Task, req *protocol.Request) stage.Result {
	replies, failure := command.Values(t.AskAll(p.client.Routes().InService(), req.Wire))
	if failure != nil {
		return *failure
	}
	var most int64
	for _, reply := range replies {
		most = max(most, reply.Int())
	}
	return command.Int(most)
}
