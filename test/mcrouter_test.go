package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// An mcrouterPool is servers that are filled as one of mcrouter's PoolRoutes would fill them.
type mcrouterPool struct {
	servers []*testbed.Server
	conns   []*testbed.MemcachedConn
	placed  *routing.Pool
}

func newMcrouterPool(t *testing.T, size int, settings ...string) (p mcrouterPool) {
	var addrs []string
	for i := range size {
		p.servers = append(p.servers, testbed.Memcached(t))
		addrs, p.conns = append(addrs, p.servers[i].Addr), append(p.conns, testbed.DialMemcached(t, p.servers[i].Addr))
	}
	table, err := routing.Parse([]byte(testbed.Routing(testbed.MemcachedPool("p", addrs...).With(settings...))))
	if err != nil {
		t.Fatal(err)
	}
	p.placed = table.Pools[0]
	return p
}

func (p mcrouterPool) owner(key string) *testbed.MemcachedConn {
	return p.conns[p.placed.Place([]byte(key))]
}

func (p mcrouterPool) String() string {
	list := ""
	for _, s := range p.servers {
		list += fmt.Sprintf("%q, ", s.Addr)
	}
	return fmt.Sprintf(`{"server_timeout": %d, "servers": [%s]}`, testbed.Patience.Milliseconds(), list)
}

func TestImportFindsEveryKeyWhereMcrouterHasIt(t *testing.T) {
	t.Parallel()
	main := newMcrouterPool(t, 3, "placement: crc32", "salt: s")
	near, far := newMcrouterPool(t, 2, "placement: ch3"), newMcrouterPool(t, 2, "placement: ch3")
	source := tempDocument(t, fmt.Sprintf(`{
		"pools": {"main": %s, "near": %s, "far": %s},
		"routes": {"/east/web/": {
			"type": "PrefixSelectorRoute",
			"wildcard": {"type": "SaltedFailoverRoute", "pool": "main", "hash": {"hash_func": "Crc32", "salt": "s"}},
			"policies": {"page:": {
				"type": "OperationSelectorRoute",
				"operation_policies": {"get": {"type": "MissFailoverRoute", "children": ["PoolRoute|near", "PoolRoute|far"]}},
				"default_policy": {"type": "AllSyncRoute", "children": ["PoolRoute|far", "PoolRoute|near"]},
			}},
		}},
	}`, main, near, far))
	var keys, pages []string
	for i := range 30 {
		key, page := fmt.Sprintf("user:%d|#|%d", i/2, i), fmt.Sprint("page:", i)
		keys, pages = append(keys, key, page), append(pages, page)
		main.owner(key).Set(key, "warm")
		near.owner(page).Set(page, "warm")
		far.owner(page).Set(page, "unseen") // mcrouter's clients never get this
	}
	out := t.TempDir()
	runCLI(t, "", "import", "mcrouter", source, "--out", out, "--listen", testbed.FreeAddr(t)).want(0, "ACTION NEEDED: line 9", "stop every mcrouter first")
	text, err := os.ReadFile(filepath.Join(out, "routing.yaml"))
	if err != nil {
		t.Fatal(err)
	}
	document := strings.Replace(string(text), "{mode: detect}", "{mode: copy, pinned: [hot]}\n    namespaces: [{pattern: 'cart:*:'}]", 1)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: document, Threads: 1, Extra: "zone: far", Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main"}},
	})
	c := testbed.DialMemcached(t, proxy.Addr("main"))
	want := func(key, value string) {
		t.Helper()
		for _, key := range []string{key, "/east/web/" + key, "/*/*/" + key} {
			if got, _ := c.Get(key); got != value {
				t.Fatalf("%s is %q, want %q", key, got, value)
			}
		}
	}
	wantWarm := func() {
		t.Helper()
		for _, key := range keys {
			want(key, "warm")
		}
	}
	wantWarm()

	// mcrouter would find each replica too.
	for _, page := range pages {
		testbed.Eventually(t, "the first sweep", func() bool { value, _ := far.owner(page).Get(page); return value == "warm" })
	}
	c.Set("/east/web/page:new", "both")
	for _, pool := range []mcrouterPool{near, far} {
		if got, _ := pool.owner("page:new").Get("page:new"); got != "both" {
			t.Fatalf("a replica is %q", got)
		}
	}

	// A name as short as A is also a part of the words of a reply.
	c.Send("set /*/*/A 3 0 1\r\n1\r\nincr A 1\r\nincr /*/*/A 1\r\nget A /east/web/A /*/*/B\r\nmg /*/*/A k t v\r\ndelete /*/*/A\r\nget A\r\n")
	c.Expect("STORED\r\n2\r\n3\r\nVALUE A 3 1\r\n3\r\nVALUE /east/web/A 3 1\r\n3\r\nEND\r\nVA 1 k/*/*/A t-1\r\n3\r\nDELETED\r\nEND\r\n")
	for key, why := range map[string]string{"/west/web/A": "not among", "/*/*/": "cannot be used", "/*/*/__cacheproxy:x": "cannot be used"} {
		for _, command := range []string{"delete ", "get ", "get A ", "mg "} {
			if reply := c.Do(command + key); !strings.HasPrefix(reply, "SERVER_ERROR") || !strings.Contains(reply, why) {
				t.Errorf("%s%s: got %q", command, key, reply)
			}
		}
	}

	// Writes with a routing prefix reach a hot key's copies, and namespaces.
	for _, value := range []string{"old", "new"} {
		c.Set("/*/*/hot", value)
		proxy.UntilGrown("cacheproxy_hotkey_copy_hits_total", 3, func() { want("hot", value) })
	}
	c.Send("delete /*/*/hot\r\nget hot\r\nget hot\r\n") // the reads must not overtake it at a copy
	c.Expect("DELETED\r\nEND\r\nEND\r\n")
	c.Set("/*/*/cart:1:a", "full")
	want("cart:1:a", "full")
	c.Send("delete /east/web/cart:1:\r\nget cart:1:a\r\n")
	c.Expect("DELETED\r\nEND\r\n")

	// Taking out the first server renumbers the others.
	proxy.SetRouting(strings.Replace(document, "      - address: "+main.servers[0].Addr+"\n", "", 1))
	main.servers[0].Kill()
	wantWarm()

	main.servers[1].Kill()
	for _, key := range keys {
		testbed.Eventually(t, "a stand-in", func() bool { return c.Do("set /*/*/"+key+" 0 0 3", "new") == "STORED" })
		want(key, "new")
	}
}
