package commands

import (
	"fmt"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// DetachedMessage is why a proxy whose plan may no longer stand refuses a request.
const DetachedMessage = "this proxy has lost contact with its fleet, which may have moved on"

// wholePool serves the commands that concern every server a listener can reach.
type wholePool struct{ stateless }

func (*wholePool) handle(c *Client, req *protocol.Request) Outcome {
	if req.Action != protocol.Special {
		return Pass
	}
	switch req.Command.Name {
	case "scan":
		return c.listKeys(req, (*listing).scan)
	case "dbsize":
		return c.listKeys(req, (*listing).count)
	case "randomkey":
		return c.listKeys(req, (*listing).pick)
	case "keys":
		if !c.Listener().Allows(config.AllowKeys) {
			return c.refusePoolCommand(req, protocol.ClientError, needsPermission(config.AllowKeys))
		}
		return c.listKeys(req, (*listing).match)
	case "flushdb", "flushall":
		return c.flushRedis(req)
	case "flush_all":
		return c.flush(req, req.Wire)
	case "stats":
		return c.memcachedStats(req)
	case "mg":
		return c.forwardWithKeyEcho(req)
	}
	return Pass
}

func needsPermission(permission config.Permission) string {
	return fmt.Sprintf("it needs allow: [%s] on the listener", permission)
}

func (c *Client) refusePoolCommand(req *protocol.Request, kind protocol.ErrorKind, why string) Outcome {
	var reply []byte
	if !req.Quiet {
		reply = c.Codec().AppendError(nil, kind, req.Command.Name+" is refused: "+why)
	}
	c.Refuse(reply)
	return Done
}

// A keyspace is one database of one server, which several pools may share.
type keyspace struct {
	address  string
	database int
}

func (at place) address() string { return at.pool.Servers[at.index].Address }

func (at place) keyspace() keyspace { return keyspace{at.address(), at.pool.Access.Database} }

// distinctPlaces is places, less the stores that an earlier pool has too.
func (c *Client) distinctPlaces() []place { return distinct(c.places(), place.store) }

func (at place) store() routing.ServerID { return at.pool.ServerID(at.index) }

func distinct[Identity comparable](servers []place, identify func(place) Identity) []place {
	seen := map[Identity]bool{}
	return slices.DeleteFunc(servers, func(at place) bool {
		again := seen[identify(at)]
		seen[identify(at)] = true
		return again
	})
}

// obstacle says why the servers cannot be taken for the whole of the client's
// keys, or is empty.
func (c *Client) obstacle() string {
	if c.Detached() {
		return DetachedMessage
	}
	view := c.View()
	for _, reached := range c.Home().Reach() {
		if reached.IsCluster() && reached.ShardDigest() == 0 {
			return fmt.Sprintf("no seed of pool %q has told of its cluster yet", reached.Name)
		}
		for _, outage := range view.Plan.OutagesByName() {
			if outage.Pool == reached.Name {
				return fmt.Sprintf("server %q is out of service", outage.Server)
			}
		}
	}
	return ""
}

// allAnswered is a broadcast's done for a command that fails if any server does.
func (c *Client) allAnswered(then func([]stage.Result)) func([]stage.Result) {
	return func(results []stage.Result) {
		if len(results) == 0 || succeeded(worstOf(results)) {
			then(results)
		} else {
			c.finish(worstOf(results))
		}
	}
}
