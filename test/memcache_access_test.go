package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// guardedMemcached returns a pool's auth setting, and starts servers that ask for it.
func guardedMemcached(t *testing.T) (auth string, start func(testing.TB, ...string) *testbed.Server) {
	dir := t.TempDir()
	for name, content := range map[string]string{"users": "app:sesame\n", "password": "sesame\n"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	return fmt.Sprintf("auth: {username: app, password_file: %q}", filepath.Join(dir, "password")),
		func(t testing.TB, args ...string) *testbed.Server {
			spec := localserver.Memcached(testbed.FreeAddr(t), append(args, "-Y", filepath.Join(dir, "users"))...)
			spec.Ready = localserver.Answers(spec.Addr, "version\r\n", "CLIENT_ERROR")
			return testbed.Start(t, spec)
		}
}

func textLogin(c *testbed.MemcachedConn, credentials string) string {
	return c.Do(fmt.Sprintf("set any 0 0 %d", len(credentials)), credentials)
}

func plainLogin(user, password string) testbed.Packet {
	return testbed.Packet{Opcode: testbed.OpLogIn, Key: "PLAIN", Value: user + "\x00" + user + "\x00" + password}
}

func TestMemcachedUsers(t *testing.T) {
	t.Parallel()
	server := testbed.Memcached(t)
	addr := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.MemcachedPool("main", server.Addr)), Env: []string{"PW=" + accessPassword}, Threads: 1,
		Listeners: []testbed.Listener{{Protocol: "memcached", Pool: "main", Extra: accessUsers}},
		Extra:     "limits: {max_item_size: 2KiB}",
	}).Addr("main")
	direct, oversized := testbed.DialMemcached(t, server.Addr), strings.Repeat("v", 3000)
	direct.Set("k", "1")
	direct.Set("app:k", "1")
	writes := [][]string{
		{"set k 0 0 1", "2"}, {"set k 0 0 3000", oversized}, {"delete k"}, {"incr k 1"}, {"touch k -1"}, {"gat -1 k"}, {"ms k 1", "2"},
		{"ms k 3000", oversized}, {"md " + encodeKey("k") + " b"}, {"ma k"}, {"mg k T-1"}, {"flush_all"},
	}
	reads := [][]string{{"get app:k k"}, {"mg k v"}, {"me k"}, {"mg " + encodeKey("a\nb") + " b k"}}
	binaryWrites := []testbed.Packet{
		testbed.Store(testbed.OpSetQ, "k", "2", 0, 0), testbed.Store(testbed.OpSet, "k", oversized, 0, 0), {Opcode: testbed.OpDelete, Key: "k"},
		testbed.Count(testbed.OpIncrement, "k", 1, 0, 0), testbed.Touch(testbed.OpGAT, "k", 3_000_000), {Opcode: testbed.OpFlush},
	}

	t.Run("before the login", func(t *testing.T) {
		text, c := testbed.DialMemcached(t, addr), testbed.DialBinary(t, addr)
		for _, request := range append(append(reads, writes[1:]...), []string{"stats"}, []string{"version"}, []string{"nonsense"}) {
			wantMeta(t, text, "CLIENT_ERROR unauthenticated", request...)
		}
		for _, guess := range []string{"app wrong", "nobody " + accessPassword, "app"} {
			wantPrefix(t, textLogin(text, guess), "CLIENT_ERROR authentication failure")
		}
		text.Send("delete k noreply\r\nquit\r\n")
		text.ExpectClosed()

		c.Want(testbed.StatusOK, testbed.Packet{Opcode: testbed.OpVersion})
		wantPrefix(t, c.Want(testbed.StatusOK, testbed.Packet{Opcode: testbed.OpMechanisms}).Value, "PLAIN")
		for _, request := range append(binaryWrites, testbed.Packet{Opcode: testbed.OpGetKQ, Key: "k"}, testbed.Packet{Opcode: testbed.OpStat}) {
			c.Want(testbed.StatusDenied, request)
		}
		c.Send(testbed.Packets(testbed.Packet{Opcode: testbed.OpLogIn, Key: "PLAIN", Value: strings.Repeat("x", 5000)}))
		if got := c.Response(); got.Status != testbed.StatusInvalid {
			t.Errorf("a huge login gave %v", got)
		}
	})

	t.Run("restricted", func(t *testing.T) {
		for user, refused := range map[string][][]string{"reader": writes, "app": append(reads, writes...)} {
			text, c := testbed.DialMemcached(t, addr), testbed.DialBinary(t, addr)
			wantPrefix(t, textLogin(text, user+" "+accessPassword), "STORED")
			text.Send("delete k noreply\r\n")
			for _, request := range refused {
				wantPrefix(t, text.Do(request...), "CLIENT_ERROR access denied: ")
			}
			wantMeta(t, text, "VA 1\r\n1", "mg app:k v")
			wantPrefix(t, text.Do("stats"), "STAT ")

			c.Want(testbed.StatusOK, plainLogin(user, accessPassword))
			for _, request := range binaryWrites {
				wantPrefix(t, c.Want(testbed.StatusDenied, request).Value, "access denied: ")
			}
			if c.WantValue("app:k", "1"); user == "app" {
				c.Set("app:"+longOddKey[:240], "v")
				got := c.Burst(testbed.Packet{Opcode: testbed.OpGetQ, Key: "k"}, testbed.Packet{Opcode: testbed.OpGetQ, Key: "app:k"})
				if len(got) != 2 || got[0].Status != testbed.StatusDenied || got[1].Value != "1" {
					t.Errorf("a burst with one forbidden key gave %v", got)
				}
			}
		}
	})
	wantMeta(t, direct, "VALUE k 0 1\r\n1\r\nEND", "get k any")

	t.Run("unrestricted", func(t *testing.T) {
		c := testbed.DialBinary(t, addr)
		login := plainLogin("default", accessPassword)
		if got := c.Burst(login, testbed.Store(testbed.OpSetQ, "k", "2", 0, 0)); len(got) != 1 || got[0].Value != "Authenticated" {
			t.Errorf("got %v", got)
		}
		c.WantValue("k", "2")
		login.Key, login.Opaque = "CRAM-MD5", 7
		c.Want(testbed.StatusDenied, login)
		c.Want(testbed.StatusDenied, testbed.Packet{Opcode: testbed.OpGet, Key: "k"})
	})
}

func TestLoggingInToMemcached(t *testing.T) {
	t.Parallel()
	auth, start := guardedMemcached(t)
	sasl := localserver.Memcached(testbed.FreeAddr(t), "-B", "binary") // as -S implies, which needs a SASL set-up
	sasl.Ready = localserver.Answers(sasl.Addr, "")
	guarded, open, binaryOnly := start(t), testbed.Memcached(t), testbed.Start(t, sasl)
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Threads: 1, Routing: testbed.Routing(
		testbed.MemcachedPool("open", open.Addr).With(auth),
		testbed.MemcachedPool("wrong", guarded.Addr).With(strings.Replace(auth, "app", "other", 1)),
		testbed.MemcachedPool("missing", start(t).Addr),
		testbed.MemcachedPool("sasl", binaryOnly.Addr).With(auth),
	)})
	for pool, cause := range map[string]string{"wrong": "authentication failure", "missing": "the pool has no auth", "sasl": "use -Y instead"} {
		wantPrefix(t, testbed.DialMemcached(t, proxy.Addr(pool)).Do("get k"), "SERVER_ERROR server ")
		proxy.AwaitLogged(cause)
	}

	// To a server that asks for no login, one would be a set of the password.
	wantMeta(t, testbed.DialMemcached(t, proxy.Addr("open")), "END", "get k")
	if log := proxy.Log(); strings.Contains(log, "sesame") {
		t.Errorf("the password is in the log:\n%s", log)
	}
	wantMeta(t, testbed.DialMemcached(t, open.Addr), "EN", "mg __cacheproxy:login v")
}
