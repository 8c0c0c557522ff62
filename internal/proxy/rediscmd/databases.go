package rediscmd

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
)

const (
	selectInsideMulti = "ERR SELECT of another database is not supported by this proxy inside MULTI: a transaction runs in one, so select it first"
	copyAcross        = "ERR COPY to another database is not supported by this proxy: each has its own hot-key copies and moves; use DUMP and RESTORE"
	watchedElsewhere  = "the watched keys are in another database, and this proxy runs a transaction in one"
)

// databases is how many the newest plan gives the listener's pool.
func (c *Client) databases() int { return c.Routes().First().Home.Databases }

// databaseObjection returns why a request cannot run in the client's database, or "".
func (c *Client) databaseObjection(req *protocol.Request, h *handler) string {
	v := req.Command.Verb
	switch {
	case req.Action == protocol.Answer:
		return ""
	case c.Database() > 0 && h.scope != ownConnection && c.Database() >= c.databases():
		return "ERR " + command.DroppedDatabaseMessage
	case req.Action != protocol.Special || v != verb.Select && v != verb.Copy:
		return ""
	}
	switch number, databases := resp.DatabaseIn(req), c.databases(); {
	case number < 0 || number >= int64(databases):
		return fmt.Sprintf("ERR DB index is out of range: pool %q has databases: %d in the routing document", c.Routes().Home.Declared(), databases)
	case number == int64(c.Database()):
	case v == verb.Copy:
		return copyAcross
	case c.transaction.open:
		return selectInsideMulti
	}
	return ""
}

// selectDatabase lets earlier requests finish first. Each database has its own server
// connections, so a later PUBLISH could pass the write that it announces.
func (c *Client) selectDatabase(req *protocol.Request) command.Outcome {
	if number := int(resp.DatabaseIn(req)); number != c.Database() {
		if !c.Idle() {
			return command.Wait
		}
		c.SetDatabase(number)
	}
	return c.Answer(command.OK)
}

// copyWithin serves a COPY that names the client's own database.
func (c *Client) copyWithin(req *protocol.Request) command.Outcome {
	return c.ForwardTracked(resp.WithoutDatabase(req), nil)
}
