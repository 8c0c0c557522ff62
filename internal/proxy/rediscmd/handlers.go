package rediscmd

import (
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// A handler serves the commands of one verb. Its zero scope and when allow them only
// to a user with no restrictions, in no special mode.
type handler struct {
	serve serveFunc
	scope scope
	when  when
}

// A serveFunc must end in one of the ways of a command.Session.
type serveFunc func(*Client, *protocol.Request) command.Outcome

// when lists the circumstances in which a command may run too.
type when uint8

const (
	readOnly        when = 1 << iota // for a read-only user, unless it is a protocol.Write
	beforeLogin                      // for a client that has yet to log in
	insideMulti                      // at once, where others are queued
	whileSubscribed                  // in RESP2's subscribed mode
)

var handlers = [verb.Count]handler{
	verb.Auth:       {slow((*Client).auth), ownConnection, readOnly | beforeLogin | insideMulti},
	verb.Reset:      {slow((*Client).reset), ownConnection, readOnly | beforeLogin | insideMulti | whileSubscribed},
	verb.Select:     {(*Client).selectDatabase, ownConnection, readOnly},
	verb.Hello:      {slow((*Client).hello), filteredReply, readOnly | beforeLogin},
	verb.ClientID:   {atOnce((*Client).clientID), filteredReply, readOnly},
	verb.ClientInfo: {atOnce((*Client).clientInfo), filteredReply, readOnly},
	verb.GetName:    {atOnce((*Client).getName), filteredReply, readOnly},
	verb.SetName:    {atOnce((*Client).setName), filteredReply, readOnly},
	verb.SetInfo:    {atOnce((*Client).setInfo), filteredReply, readOnly},
	verb.Info:       {slow((*Client).info), filteredReply, readOnly},
	verb.Time:       {atOnce((*Client).time), filteredReply, readOnly},
	verb.Role:       {atOnce((*Client).role), filteredReply, readOnly},
	verb.Cluster:    {(*Client).cluster, filteredReply, readOnly},
	verb.Asking:     {atOnce((*Client).asking), filteredReply, readOnly},
	verb.ConfigGet:  {(*Client).configGet, filteredReply, readOnly},
	verb.Command:    {(*Client).describeCommands, filteredReply, readOnly},

	verb.Multi:   {atOnce((*Client).multi), ownConnection, readOnly | insideMulti},
	verb.Exec:    {(*Client).exec, ownConnection, readOnly | insideMulti},
	verb.Discard: {atOnce((*Client).discard), ownConnection, readOnly | insideMulti},
	verb.Watch:   {slow((*Client).watch), namedKeys, readOnly | insideMulti},
	verb.Unwatch: {atOnce((*Client).unwatch), ownConnection, readOnly},

	// A script can use keys that it does not declare. The server keeps a read-only
	// one from writing.
	verb.Eval:            {(*Client).eval, anyKey, readOnly},
	verb.EvalSHA:         {(*Client).evalSHA, anyKey, readOnly},
	verb.FCall:           {(*Client).fcall, anyKey, readOnly},
	verb.ScriptLoad:      {slow((*Client).loadScript), anyKey, readOnly},
	verb.ScriptExists:    {slow((*Client).findScripts), anyKey, readOnly},
	verb.ScriptFlush:     {slow((*Client).flushScripts), anyKey, 0},
	verb.FunctionList:    {slow((*Client).describeFunctions), anyKey, readOnly},
	verb.FunctionChange:  {slow((*Client).changeFunctions), anyKey, 0},
	verb.FunctionRestore: {slow((*Client).restoreFunctions), anyKey, 0},
	verb.FunctionFlush:   {slow((*Client).flushFunctions), anyKey, 0},

	verb.Pop:         {slow((*Client).block), namedKeys, 0},
	verb.MultiPop:    {slow((*Client).block), namedKeys, 0},
	verb.ReadStreams: {slow((*Client).block), namedKeys, readOnly},

	verb.Publish:      {(*Client).publish, oneChannel, 0},
	verb.Subscribe:    {slow((*Client).Subscribe), namedChannels, readOnly | whileSubscribed},
	verb.SSubscribe:   {slow((*Client).Subscribe), namedChannels, readOnly | whileSubscribed},
	verb.PSubscribe:   {slow((*Client).Subscribe), channelPatterns, readOnly | whileSubscribed},
	verb.Unsubscribe:  {slow((*Client).Unsubscribe), ownConnection, readOnly | whileSubscribed},
	verb.SUnsubscribe: {slow((*Client).Unsubscribe), ownConnection, readOnly | whileSubscribed},
	verb.PUnsubscribe: {slow((*Client).Unsubscribe), ownConnection, readOnly | whileSubscribed},
	verb.Channels:     {slow((*Client).ListChannels), anyKey, readOnly},
	verb.NumSub:       {slow((*Client).CountSubscribers), countedChannels, readOnly},
	verb.NumPat:       {slow((*Client).CountPatterns), anyKey, readOnly},

	verb.Tracking:     {(*Client).SetTracking, trackedKeys, readOnly},
	verb.Caching:      {atOnce((*Client).SetCaching), filteredReply, readOnly},
	verb.TrackingInfo: {atOnce((*Client).TrackingInfo), filteredReply, readOnly},
	verb.GetRedir:     {atOnce((*Client).GetRedir), filteredReply, readOnly},

	verb.Scan:      {onOneNode(lists((*listing).scan)), filteredReply, readOnly},
	verb.Keys:      {onOneNode((*Client).keys), filteredReply, readOnly},
	verb.DBSize:    {onOneNode(lists((*listing).count)), anyKey, readOnly},
	verb.RandomKey: {lists((*listing).pick), anyKey, readOnly},
	verb.Flush:     {slow((*Client).flush), anyKey, 0},
	verb.FlushAll:  {slow((*Client).flush), anyKey, 0},

	verb.Copy: {(*Client).copyWithin, namedKeys, 0},
}

// atOnce is for a command that the proxy answers from what it knows.
func atOnce(answer func(*Client, *protocol.Request) stage.Result) serveFunc {
	return func(c *Client, req *protocol.Request) command.Outcome { return c.Answer(answer(c, req)) }
}

// slow is for one that has the session to itself, and may wait.
func slow(run func(*Client, *command.Task, *protocol.Request) stage.Result) serveFunc {
	return func(c *Client, req *protocol.Request) command.Outcome {
		return c.Alone(req, func(t *command.Task, req *protocol.Request) stage.Result { return run(c, t, req) })
	}
}

func (c *Client) block(t *command.Task, req *protocol.Request) stage.Result {
	if !req.Command.Is(protocol.Write) && c.WillCache() {
		t.AfterAnswer = func() { c.Revoke(req.Keys) }
	}
	return c.Block(t, req, c.Listener().Allows(config.AllowSplitTransactions))
}

func (c *Client) publish(req *protocol.Request) command.Outcome {
	return c.Forward(req, func(op *stage.Op, _ stage.Handler, done stage.Done) { c.Publish(op.Args, done) })
}
