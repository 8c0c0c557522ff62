package commands

import (
	"maps"
	"slices"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// census asks each server its own question, and answers with the merged replies,
// or with the first failure.
func (c *Client) census(servers []place, question func(place) []byte, merge func(replies map[place][]byte) []byte) {
	queries := make([]query, len(servers))
	for i, at := range servers {
		queries[i] = query{at, question(at)}
	}
	c.sendAll(queries, protocol.Single, c.allAnswered(func(results []stage.Result) {
		replies := map[place][]byte{}
		for i, result := range results {
			replies[servers[i]] = result.Reply
		}
		c.finish(stage.Result{Reply: merge(replies)})
	}))
}

func (c *Client) serversInService() []place { return slices.DeleteFunc(c.places(), c.outOfService) }

// channelQuestion is a PUBSUB request, with channels as a server knows them.
func channelQuestion(subcommand []byte, channels []string, at place) []byte {
	wire := appendBulks(redcon.AppendArray(nil, 2+len(channels)), "PUBSUB", string(subcommand))
	for _, channel := range channels {
		wire = appendBulks(wire, swapDatabase(channel, at))
	}
	return wire
}

func textsOf(words [][]byte) (texts []string) {
	for _, word := range words {
		texts = append(texts, string(word))
	}
	return texts
}

func (c *Client) listChannels(args [][]byte) {
	question := func(at place) []byte { return channelQuestion(args[1], textsOf(args[2:]), at) }
	c.census(c.serversInService(), question, func(replies map[place][]byte) []byte {
		var channels []string
		for at, reply := range replies {
			for _, name := range scalarsOf(reply) {
				if channel := swapDatabase(string(name), at); c.mayHear(channel, nil) {
					channels = append(channels, channel)
				}
			}
		}
		slices.Sort(channels)
		channels = slices.Compact(channels)
		return bulkArray(channels...)
	})
}

// countSubscribers asks each channel's own server, where all its subscribers are.
func (c *Client) countSubscribers(args [][]byte) {
	channels, shares := textsOf(args[2:]), map[place][]string{}
	for _, channel := range channels {
		at := c.channelServer([]byte(channel))
		shares[at] = append(shares[at], channel)
	}
	question := func(at place) []byte { return channelQuestion(args[1], shares[at], at) }
	c.census(slices.Collect(maps.Keys(shares)), question, func(replies map[place][]byte) []byte {
		counts := map[string]int64{}
		for at, reply := range replies {
			pairs := elementsOf(reply)
			for i := range min(len(pairs)/2, len(shares[at])) {
				counts[shares[at][i]] = numberOf(pairs[2*i+1])
			}
		}
		merged := redcon.AppendArray(nil, 2*len(channels))
		for _, channel := range channels {
			merged = redcon.AppendInt(appendBulks(merged, channel), counts[channel])
		}
		return merged
	})
}

// countPatterns takes the highest count, since each pattern is on every server.
func (c *Client) countPatterns(wire []byte) {
	c.census(c.serversInService(), func(place) []byte { return wire }, func(replies map[place][]byte) []byte {
		var most int64
		for _, reply := range replies {
			most = max(most, numberOf(reply))
		}
		return redcon.AppendInt(nil, most)
	})
}
