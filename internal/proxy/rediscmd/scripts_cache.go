package rediscmd

import (
	"bytes"
	"crypto/sha1"
	"encoding/hex"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/maypok86/otter/v2"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	maxScriptCacheBytes = 64 << 20
	scriptEntryBytes    = 256
	// Servers keep what SCRIPT LOAD gives them for ever, so an application that
	// makes up a new script for each call must not have them all passed on.
	maxSpreadScripts = 1000
)

// scriptCache holds the Lua scripts that clients have sent, for servers that lack them.
type scriptCache struct {
	once    sync.Once
	scripts *otter.Cache[scriptKey, *script]
	spread  atomic.Int64
}

type scriptKey struct {
	pool   string
	digest [sha1.Size]byte
}

type script struct {
	body         []byte
	saysNoScript bool
}

func newScript(body []byte) *script {
	return &script{body: bytes.Clone(body), saysNoScript: bytes.Contains(body, noScript)}
}

func (s *scriptCache) all() *otter.Cache[scriptKey, *script] {
	s.once.Do(func() {
		s.scripts = otter.Must(&otter.Options[scriptKey, *script]{
			MaximumWeight: maxScriptCacheBytes,
			Weigher:       func(_ scriptKey, s *script) uint32 { return uint32(len(s.body) + scriptEntryBytes) },
		})
	})
	return s.scripts
}

func (s *scriptCache) forget(pool string) {
	for key := range s.all().Keys() {
		if key.pool == pool {
			s.all().Invalidate(key)
		}
	}
}

func (c *Client) scriptKeyOf(body []byte) scriptKey {
	return scriptKey{c.Routes().Home.Name, sha1.Sum(body)}
}

// knownScript returns the script with a digest in hexadecimal, or nil.
func (c *Client) knownScript(digest []byte) *script {
	key := scriptKey{pool: c.Routes().Home.Name}
	if len(digest) != hex.EncodedLen(sha1.Size) {
		return nil
	}
	if _, err := hex.Decode(key.digest[:], digest); err != nil {
		return nil
	}
	known, _ := c.shared.scripts.all().GetIfPresent(key)
	return known
}

// learnScript remembers an EVAL's script. A new one also goes to every server,
// where the other proxies' clients will find it.
func (c *Client) learnScript(body []byte) {
	cache, key := &c.shared.scripts, c.scriptKeyOf(body)
	if _, known := cache.all().GetIfPresent(key); known {
		return
	}
	cache.all().Set(key, newScript(body))
	if cache.spread.Add(1) > maxSpreadScripts {
		return
	}
	routes, wire := c.Routes(), command.Array("SCRIPT", "LOAD", string(body))
	for _, at := range routes.Places() {
		routes.Server(at).Send(c.Client(), wire, protocol.Single, func(result stage.Result) {
			if bytes.HasPrefix(result.Reply, []byte("-ERR Error compiling")) {
				cache.all().Invalidate(key)
			}
		})
	}
}

// appendEval appends the EVAL that does what an EVALSHA asks.
func (s *script) appendEval(wire []byte, evalSHA *protocol.Command, args [][]byte) []byte {
	name := "EVAL"
	if !evalSHA.Is(protocol.Write) {
		name = "EVAL_RO"
	}
	const framing = 16
	size := len(s.body)
	for _, arg := range args {
		size += len(arg) + framing
	}
	wire = resp.AppendArray(slices.Grow(wire, size), len(args))
	wire = resp.AppendBulk(resp.AppendBulk(wire, name), s.body)
	return resp.AppendBulk(wire, args[2:]...)
}
