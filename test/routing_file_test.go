package e2e

import (
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func (b *storeBed) onFile(pool testbed.Pool) *testbed.Proxy {
	return testbed.StartProxy(b, testbed.ProxyConfig{Routing: testbed.Routing(pool)})
}

func (b *storeBed) awaitSettled(p *testbed.Proxy) {
	b.Helper()
	testbed.Eventually(b, "the file to be in force", func() bool { s := p.Status(); return s.Settled && s.RoutingError == "" })
}

func TestKeysFollowARoutingFileThroughEditsAndRestarts(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		p := b.onFile(b.pool(0, 1))
		b.write(p, "first")
		p.SetRouting(testbed.Routing(b.pool(0, 1, 2)))
		b.wantAll("first", b.read(p))
		b.write(p, "second")

		p.Kill()
		p.WriteRouting(testbed.Routing(b.pool(0, 1)))
		p.Restart()
		b.wantAll("second", b.read(p))
		b.awaitSettled(p)
		b.wantAll("second", b.read(p))
		b.wantAll("miss", b.each(b.servers[2].Addr, ""))
	})
}

func TestARestartDuringAnOutageBringsNoOldValueBack(t *testing.T) {
	eachStoreBed(t, func(b *storeBed) {
		relay := testbed.StartRelay(b, b.servers[0].Addr)
		named := func(policy string) string {
			pool := b.pool(0, 1).With("failover: {to: next, ttl: 1h, on_lost_track: " + policy + "}")
			return strings.Replace(testbed.Routing(pool), b.servers[0].Addr, relay.Addr, 1)
		}
		document, renamed := named, strings.NewReplacer("  main:", "  other:").Replace
		p := testbed.StartProxy(b, testbed.ProxyConfig{Routing: document("hold")})
		b.write(p, "old")
		relay.Cut()
		testbed.Eventually(b, "writes to be diverted", func() bool { return b.each(p.Addr("main"), "new")["ok"] == keyCount })
		p.Kill()
		relay.Heal()
		if b.protocol == protocol.Redis { // and under another name, which the listener must follow
			p.WriteRouting(renamed(document("hold")))
			rewriteFile(b.T, p.ProcessFile, `pool: "main"`, `pool: "other"`)
			document = func(policy string) string { return renamed(named(policy)) }
		}
		p.Restart()
		wantNoOld := func() {
			if counts := b.read(p); counts["old"] > 0 || counts["new"] == 0 {
				b.Fatalf("replies were %v", counts)
			}
		}
		wantNoOld()
		testbed.Eventually(b, "the server to be held", func() bool { return strings.Contains(p.StatusText(), `"held"`) })
		p.SetRouting(document("flush"))
		testbed.Eventually(b, "the server to return", func() bool { return strings.Contains(p.StatusText(), `"outages": []`) })
		wantNoOld()
	})
}

func TestProxiesThatShareServersNeitherMoveNorDivertKeys(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	pool := b.pool(0, 1).With("failover: {to: next}", "timeout: 2s")
	first, second := b.onFile(pool), b.onFile(pool)
	b.write(first, "shared")
	first.WriteRouting(testbed.Routing(b.pool(0, 1, 2).With("failover: {to: next}")))
	b.awaitError(first, "use etcd, stop the others first, or set reshard: swap")
	b.wantAll("shared", b.read(second))

	b.servers[1].Pause()
	second.AwaitLogged("failover refused")
	b.servers[1].Resume()
	if strings.Contains(second.StatusText(), "diverted\"") {
		t.Error("keys were diverted")
	}
	second.Signal(syscall.SIGTERM)
	b.awaitSettled(first)
	b.wantAll("shared", b.read(first))
}

func TestAPausedProxyTakesUpWhatAnotherDidMeanwhile(t *testing.T) {
	b := newStoreBed(t, protocol.Memcached)
	paused := b.onFile(b.pool(0, 1))
	b.write(paused, "old")
	paused.Pause()
	other := b.onFile(b.pool(0, 1, 2))
	b.awaitSettled(other)
	b.write(other, "new")
	paused.Resume()
	b.awaitOnly("new", paused)
}

// awaitOnly waits until no read fails, and allows for no other answer meanwhile.
func (b *storeBed) awaitOnly(gist string, p *testbed.Proxy) {
	b.Helper()
	testbed.Eventually(b, "the proxy to serve again", func() bool {
		counts := b.read(p)
		if counts[gist]+counts["error"] != keyCount {
			b.Fatalf("replies were %v", counts)
		}
		return counts["error"] == 0
	})
}

func TestASummaryOnAServerCannotHaveAPasswordSentElsewhere(t *testing.T) {
	t.Parallel()
	kept, removed := testbed.Redis(t, "--requirepass", "sesame"), testbed.Redis(t, "--requirepass", "sesame")
	config := func(settings string, addresses ...string) testbed.ProxyConfig {
		pool := testbed.RedisPool("main", addresses...).With("auth: {password_env: SECRET}", settings)
		return testbed.ProxyConfig{Routing: testbed.Routing(pool), Env: []string{"SECRET=sesame"}, Unready: len(addresses) == 1}
	}
	testbed.StartProxy(t, config("timeout: 1s", kept.Addr, removed.Addr)).Kill()
	p := testbed.StartProxy(t, config("timeout: 1s", kept.Addr))
	testbed.Eventually(t, "/readyz to name the cause", func() bool {
		code, body := p.Get("/readyz")
		return code == http.StatusServiceUnavailable && strings.Contains(body, removed.Addr) && strings.Contains(body, "reshard: swap")
	})
	p.WriteRouting(config("reshard: swap", kept.Addr).Routing)
	testbed.Eventually(t, "the proxy to be ready", func() bool { code, _ := p.Get("/readyz"); return code == http.StatusOK })
}

func TestACutOffProxyTakesUpWhatAnotherDidMeanwhile(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	relay := testbed.StartRelay(t, b.servers[0].Addr)
	cut := b.onFile(testbed.RedisPool("main", relay.Addr))
	b.write(cut, "old")
	relay.Cut()
	other := b.onFile(b.pool(0))
	other.SetRouting(testbed.Routing(b.pool(0, 1)))
	b.write(other, "new")
	relay.Heal()
	b.awaitOnly("new", cut)
}

func TestProxiesThatShareAServerServeAgainWhenItReturnsEmpty(t *testing.T) {
	b := newStoreBed(t, protocol.Memcached)
	first, second := b.onFile(b.pool(0)), b.onFile(b.pool(0))
	testbed.Eventually(t, "the proxies to find each other", func() bool { return strings.Contains(first.StatusText(), `"shared"`) })
	b.servers[0].Kill()
	first.AwaitLogged("no server answers")
	b.servers[0].Restart()
	b.awaitOnly("miss", first)
	b.awaitOnly("miss", second)
}

func TestAnEditWhileStoppedNeedsNoWordFromPoolsThatItLeavesAlone(t *testing.T) {
	b := newStoreBed(t, protocol.Redis)
	bystander := testbed.Memcached(t)
	pages := testbed.MemcachedPool("pages", bystander.Addr)
	p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(b.pool(0), pages)})
	b.write(p, "kept")
	p.Kill()
	bystander.Restart()
	p.WriteRouting(testbed.Routing(b.pool(0, 1), pages))
	p.Restart()
	b.awaitSettled(p)
	b.wantAll("kept", b.read(p))
}

func rewriteFile(t *testing.T, path, old, replacement string) {
	t.Helper()
	text, err := os.ReadFile(path)
	if err == nil {
		err = os.WriteFile(path, []byte(strings.Replace(string(text), old, replacement, 1)), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
}
