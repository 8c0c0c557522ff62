package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const (
	accessPassword = "correct horse"
	accessUsers    = `allow: [flush, keys], users: [{password_env: PW}, {name: reader, password_env: PW, read_only: true},
		{name: app, password_env: PW, key_prefixes: ["app:", "_"]}]`
	noKeyAccess     = "(error) NOPERM No permissions to access a key"
	noChannelAccess = "(error) NOPERM No permissions to access a channel"
)

func proxyWithUsers(t *testing.T, pool testbed.Pool) string {
	return testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(pool), Env: []string{"PW=" + accessPassword},
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: accessUsers}},
	}).Addr("main")
}

func logIn(t *testing.T, addr, user string) *testbed.RedisConn {
	t.Helper()
	c := testbed.DialRedis(t, addr)
	c.Want("OK", "AUTH", user, accessPassword)
	return c
}

func TestAuthAnswersAsRedisDoes(t *testing.T) {
	t.Parallel()
	open, guarded := testbed.Redis(t), testbed.Redis(t, "--requirepass", accessPassword)
	pool := testbed.RedisPool("main", testbed.Redis(t).Addr)
	for server, proxy := range map[string]string{
		guarded.Addr: proxyWithUsers(t, pool),
		open.Addr:    testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)}).Addr("main"),
	} {
		direct, proxied := testbed.DialRedis(t, server), testbed.DialRedis(t, proxy)
		// Valkey would say NOAUTH first.
		proxied.Want("(error) ERR unknown command 'NOPE', with args beginning with: 'x' ", "NOPE", "x")
		for _, request := range [][]string{
			{"GET", "k"}, {"PING"}, {"SELECT", "0"}, {"AUTH"}, {"AUTH", "a", "b", "c"}, {"AUTH", "wrong"}, {"AUTH", ""},
			{"AUTH", "nobody", accessPassword}, {"AUTH", "nobody", ""}, {"HELLO", "2", "AUTH", "nobody", "x"}, {"GET", "k"},
			{"AUTH", accessPassword}, {"GET", "k"}, {"AUTH", "default", "wrong"}, {"GET", "k"}, {"RESET"}, {"GET", "k"},
			{"AUTH", "default", accessPassword}, {"GET", "k"}, {"RESET"}, {"QUIT"},
		} {
			proxied.Want(direct.Do(request...).String(), request...)
		}
	}
}

func TestUnauthenticatedClientGetsNothingAndHoldsLittle(t *testing.T) {
	t.Parallel()
	addr, judge := startJudged(t, "~app:* +set +ping +info +role")
	c := testbed.DialRedis(t, addr)
	for _, command := range everyCommand(t, judge) {
		if command[0] == "reset" {
			continue
		}
		for n := range 5 {
			c.Send(testbed.Command(slices.Concat(command, slices.Repeat([]string{"2"}, n))...))
		}
		for range 5 {
			if reply := c.Reply(); !reply.IsError() {
				t.Errorf("%s: got %v", command, reply)
			}
		}
	}
	wantNoDenial(t, judge)
	c.Send("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$1000000\r\n" + strings.Repeat("x", 5000))
	c.Expect("-ERR too much input before authentication\r\n")
	c.ExpectClosed()

	// One that never reads fills the kernel's buffers with refusals, and not the proxy's.
	c = testbed.DialRedis(t, addr)
	flood := []byte(strings.Repeat("PING\r\n", 10_000))
	testbed.Eventually(t, "the proxy to close an unauthenticated client that reads nothing", func() bool {
		_, err := c.Write(flood)
		return err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
	})

	c = testbed.DialRedis(t, addr)
	c.Send(testbed.Command("HELLO", "2", "AUTH", "app", accessPassword) + testbed.Command("SET", "app:k", strings.Repeat("x", 1<<20)))
	if hello, set := c.Reply(), c.Reply(); hello.IsError() || set.IsError() {
		t.Fatalf("a pipeline behind a login got %v and %v", hello, set)
	}
	c.Want(noKeyAccess, "GET", "k")
}

func TestConfinedUser(t *testing.T) {
	t.Parallel()
	addr := proxyWithUsers(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	logIn(t, addr, "default").Want("OK", "MSET", "secret", "s", "app:k", "v")
	c := logIn(t, addr, "app")
	for request, want := range map[string]string{
		"GET app:k": "v", "GET secret": noKeyAccess, "GET app": noKeyAccess, "MGET app:k secret": noKeyAccess,
		"SORT app:none STORE secret": noKeyAccess, "ZUNION 9 secret": noKeyAccess, "XREAD STREAMS secret 0 0": noKeyAccess,
		"KEYS *": "[app:k]", "SCAN 0 COUNT 100": "[0 [app:k]]",
		"CLIENT TRACKING ON BCAST": noKeyAccess, "CLIENT TRACKING ON BCAST PREFIX app: PREFIX a": noKeyAccess,
		"CLIENT TRACKING ON BCAST REDIRECT PREFIX app:": noKeyAccess,
		"PUBLISH app:news x":                            "0", "PUBLISH news x": noChannelAccess, "SUBSCRIBE app:a __keyevent@0__:set": noChannelAccess,
		"PSUBSCRIBE *": noChannelAccess, "PSUBSCRIBE _*": noChannelAccess, "PSUBSCRIBE app?*": noChannelAccess,
	} {
		c.Want(want, strings.Fields(request)...)
	}
	for _, request := range []string{"DBSIZE", "RANDOMKEY", "FLUSHDB", "FLUSHALL", "EVAL x 1 app:k", "EVAL_RO x 1 app:k", "FCALL f 1 app:k"} {
		words := strings.Fields(request)
		c.Want("(error) NOPERM User app has no permissions to run the '"+strings.ToLower(words[0])+"' command", words...)
	}
	c.Want("OK", "MULTI")
	c.Want("QUEUED", "SET", "app:k", "changed")
	c.Want(noKeyAccess, "GET", "secret")
	c.Want("(error) EXECABORT Transaction discarded because of previous errors.", "EXEC")
	c.Want("v", "GET", "app:k")
	c.Want("[psubscribe app:* 1]", "PSUBSCRIBE", "app:*")
}

func TestPasswordsAreReloadedAndNeverLogged(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t, "--requirepass", "backend-new")
	authless := testbed.Redis(t, "--rename-command", "AUTH", "")
	userFile := putSecret(t, filepath.Join(t.TempDir(), "user"), "\uFEFFuser-old\r\n")
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(
			testbed.RedisPool("main", server.Addr).With("database: 2", "auth: {password_file: backend}"),
			testbed.RedisPool("authless", authless.Addr).With("auth: {password_env: PW}"),
		),
		Env:       []string{"PW=backend-other"},
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: fmt.Sprintf("users: [{password_file: %q}]", userFile)}},
	})
	proxy.AwaitLogged("unknown command 'AUTH'")
	putSecret(t, userFile, "")
	proxy.AwaitLogged("cannot reload credentials")
	c := testbed.DialRedis(t, proxy.Addr("main"))
	c.Want("OK", "AUTH", "user-old")
	putSecret(t, userFile, "user-new")
	putSecret(t, filepath.Join(filepath.Dir(proxy.RoutingFile), "backend"), "backend-new\n")
	testbed.Eventually(t, "the user's new password", func() bool { return !c.Do("AUTH", "user-new").IsError() })
	if !c.Do("AUTH", "user-old").IsError() {
		t.Error("the old password still works")
	}
	testbed.Eventually(t, "the backend's password", func() bool { return !c.Do("SET", "k", "v").IsError() })

	direct := testbed.DialRedis(t, server.Addr)
	direct.Want("OK", "AUTH", "backend-new")
	direct.Want("OK", "CONFIG", "SET", "requirepass", "backend-newer")
	direct.Do("CLIENT", "KILL", "TYPE", "normal")
	proxy.AwaitLogged("WRONGPASS")
	putSecret(t, filepath.Join(filepath.Dir(proxy.RoutingFile), "backend"), "backend-newer")
	testbed.Eventually(t, "the same database again", func() bool { return c.Do("GET", "k").Text == "v" })
	for _, secret := range []string{"user-old", "user-new", "backend-new", "backend-other"} {
		if strings.Contains(proxy.Log(), secret) {
			t.Errorf("the log shows %s", secret)
		}
	}
}

func TestPoolsShareAServerByDatabase(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	document := func(database string) string {
		return testbed.Routing(
			testbed.RedisPool("main", server.Addr).With("database: "+database, "reshard: move"),
			testbed.RedisPool("other", server.Addr),
			testbed.RedisPool("absent", server.Addr).With("database: 99"),
		)
	}
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: document("2"), Listeners: []testbed.Listener{
		{Protocol: "redis", Pool: "main", Extra: "allow: [flush]"}, {Protocol: "redis", Pool: "other"},
	}})
	proxy.AwaitLogged("DB index is out of range")
	c, other := testbed.DialRedis(t, proxy.Addr("main")), testbed.DialRedis(t, proxy.Addr("other"))
	other.Want("OK", "SET", "k", "other")
	c.Want("OK", "SELECT", "0")
	c.Want(`(error) ERR DB index is out of range: pool "main" has databases: 1 in the routing document`, "SELECT", "2")
	c.Want("OK", "SET", "k", "main")
	c.Want("1", "COPY", "k", "copy", "DB", "0", "REPLACE")
	other.Want("[other (nil)]", "MGET", "k", "copy")

	proxy.SetRouting(document("3"))
	c.Want("[main main]", "MGET", "k", "copy")
	direct := testbed.DialRedis(t, server.Addr)
	for database, want := range map[string]string{"0": "other", "2": "(nil)", "3": "main"} {
		direct.Want("OK", "SELECT", database)
		direct.Want(want, "GET", "k")
	}
	c.Want("OK", "FLUSHALL")
	other.Want("other", "GET", "k")
}
