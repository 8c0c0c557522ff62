package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/clients"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// unlistedBed is a proxy over three servers that have a module, and some commands under other names.
type unlistedBed struct {
	proxy   *testbed.Proxy
	servers []*testbed.Server
}

func startUnlistedBed(t *testing.T, describe clients.Describe) *unlistedBed {
	b, module := &unlistedBed{}, filepath.Join(t.TempDir(), "toy.so")
	if out, err := exec.CommandContext(t.Context(), "cc", "-shared", "-fPIC", "-o", module, "testdata/module.c").CombinedOutput(); err != nil {
		t.Fatalf("compiling the module: %v\n%s", err, out)
	}
	args := []string{"--loadmodule", module}
	for _, name := range strings.Fields("zunionstore scard copy flushall brpop migrate fcall move xread") {
		args = append(args, "--rename-command", name, "my"+name)
	}
	pool := testbed.RedisPool("main").With("hot_keys: {mode: copy, copy_ttl: 10m, pinned: [hot]}")
	for range 3 {
		server := testbed.Start(t, describe(testbed.FreeAddr(t), args...))
		b.servers, pool.Servers = append(b.servers, server), append(pool.Servers, server.Addr)
	}
	b.proxy = testbed.StartProxy(t, testbed.ProxyConfig{
		Routing: testbed.Routing(pool), Threads: 1, Env: []string{"PW=" + accessPassword},
		Listeners: []testbed.Listener{{Protocol: "redis", Pool: "main", Extra: `users: [{password_env: PW}, ` +
			`{name: reader, password_env: PW, read_only: true}, {name: app, password_env: PW, key_prefixes: ["app:"]}]`}},
	})
	return b
}

func (b *unlistedBed) dial(t *testing.T, user string) *testbed.RedisConn {
	return logIn(t, b.proxy.Addr("main"), user)
}

// asked counts the times that a server has run COMMAND INFO.
func (b *unlistedBed) asked(t *testing.T) int {
	calls, _ := strconv.Atoi(regexp.MustCompile(`\d+`).FindString(testbed.DialRedis(t, b.servers[0].Addr).Info("cmdstat_command|info")))
	return calls
}

func TestStockServersDescribeWhatTheTableLacks(t *testing.T) {
	t.Parallel()
	clients.EachRedis(t, func(t *testing.T, describe clients.Describe) {
		b := startUnlistedBed(t, describe)
		t.Run("order", b.keepsOrder)
		t.Run("keys", b.findsKeys)
		t.Run("copies", b.clearsCopies)
		t.Run("users", b.obeysUsers)
		t.Run("refusals", b.refuses)
		t.Run("made-up names", b.bearsMadeUpNames)
		t.Run("servers that will not say", b.explainsSilence)
	})
}

// Each name is new to the proxy here, so the pipeline has to wait in the middle.
func (b *unlistedBed) keepsOrder(t *testing.T) {
	c := b.dial(t, "default")
	c.Send("SET k 1\r\nTOY.GET k\r\nSET k 2\r\nMULTI\r\nGET k\r\nToy.Set k 3\r\nTOY GET k\r\nEXEC\r\nGET k\r\n")
	c.Expect("+OK\r\n$1\r\n1\r\n+OK\r\n+OK\r\n+QUEUED\r\n+QUEUED\r\n+QUEUED\r\n*3\r\n$1\r\n2\r\n+OK\r\n$1\r\n3\r\n$1\r\n3\r\n")
	for _, refused := range []string{"TOY.KEYLESS", "NOWHERE"} {
		c.Want("OK", "MULTI")
		c.Want("QUEUED", "TOY.SET", "k", "4")
		requireErrorReply(t, c.Do(refused, "k"), "ERR")
		requireErrorReply(t, c.Do("EXEC"), "EXECABORT")
	}
	c.Want("3", "GET", "k")
}

func (b *unlistedBed) findsKeys(t *testing.T) {
	c, spread := b.dial(t, "default"), []string{"TOY.SET"}
	for i := range 20 {
		key, tag := fmt.Sprint("key", i), fmt.Sprintf("{%d}", i)
		spread = append(spread, key, "v")
		c.Want("OK", "TOY", "SET", key, tag)
		c.Want(tag, "GET", key)
		c.Want("OK", "TOY.SET", tag+"a", key, tag+"b", "elsewhere")
		c.Want("["+key+" elsewhere]", "MGET", tag+"a", tag+"b")
		c.Want("1", "ZADD", tag+"z", "1", "member")
		c.Want("1", "MYZUNIONSTORE", tag+"sum", "1", tag+"z", "WEIGHTS", "3")
		c.Want("3", "ZSCORE", tag+"sum", "member")
	}
	requireErrorReply(t, c.Do(spread...), "CROSSSLOT")
	requireErrorReply(t, c.Do("TOY.SET", "__cacheproxy:x", "v"), "reserved")
}

func (b *unlistedBed) clearsCopies(t *testing.T) {
	c := b.dial(t, "default")
	c.Want("OK", "SET", "hot", "first")
	b.proxy.UntilGrown(copyHitsMetric, 3, func() { c.Want("first", "GET", "hot") })
	c.Want("OK", "TOY.UNMARKED", "hot", "second")
	for range 50 {
		c.Want("second", "GET", "hot")
	}
	c.Want("second", "TOY.GET", "hot")
}

func (b *unlistedBed) obeysUsers(t *testing.T) {
	reader, app := b.dial(t, "reader"), b.dial(t, "app")
	app.Want("OK", "TOY.SET", "app:k", "v")
	app.Want(noKeyAccess, "TOY.SET", "app:{k}", "v", "other:{k}", "v")
	app.Want(noKeyAccess, "MYZUNIONSTORE", "app:{k}", "2", "app:{k}", "other:{k}")
	reader.Want("v", "TOY.GET", "app:k")
	reader.Want("v", "TOY", "GET", "app:k")
	for _, write := range []string{"TOY.SET", "TOY.UNMARKED", "TOY SET"} {
		requireErrorReply(t, reader.Do(append(strings.Fields(write), "app:k", "w")...), "NOPERM User reader")
	}
	requireErrorReply(t, testbed.DialRedis(t, b.proxy.Addr("main")).Do("TOY.GET", "app:k"), "unknown command")
}

func (b *unlistedBed) refuses(t *testing.T) {
	c := b.dial(t, "default")
	for request, want := range map[string]string{
		"TOY.KEYLESS k":           "names no key",
		"TOY.ADMIN k":             "could harm",
		"TOY.MOVABLE k v":         "does not say where all its keys are",
		"TOY.GET":                 "do not show its keys",
		"TOY":                     "ERR",
		"TOY NOTHING k":           "unknown command",
		"toy|get k":               "unknown command",
		"OBJECT NOTHING k":        "unknown subcommand",
		"MYZUNIONSTORE d 9 a":     "do not show its keys",
		"MYZUNIONSTORE d":         "wrong number of arguments",
		"MYFLUSHALL":              "not supported by this proxy",
		"MYBRPOP k 0":             "may block",
		"MYXREAD STREAMS k 0":     "not supported by this proxy",
		"MYFCALL f 1 k":           "not supported by this proxy",
		"MYMOVE k 1":              "not supported by this proxy",
		"MYMIGRATE nowhere 0 k 0": "not supported by this proxy",
		"MYCOPY {k}a {k}b DB 9":   "only under its usual name",
		"MOVE k 1":                "no command may span two",
	} {
		requireErrorReply(t, c.Do(strings.Fields(request)...), want)
	}
}

func (b *unlistedBed) bearsMadeUpNames(t *testing.T) {
	const floods, names = 80, 50 // more in all than a catalog holds
	before, began := b.asked(t), time.Now()
	var flooders []*testbed.RedisConn
	for i := range floods {
		c := b.dial(t, "default")
		var pipeline strings.Builder
		for j := range names {
			fmt.Fprintf(&pipeline, "madeup%d.%d k\r\n", i, j)
		}
		c.Send(pipeline.String())
		flooders = append(flooders, c)
	}
	b.dial(t, "default").Want("0", "MYSCARD", "none")
	for _, c := range flooders {
		for range names {
			requireErrorReply(t, c.Reply(), "unknown command")
		}
	}
	if asked, most := b.asked(t)-before, int(time.Since(began)/(50*time.Millisecond))+1; asked == 0 || asked > most {
		t.Errorf("a server was asked %d times, want 1 to %d", asked, most)
	}
	flooders[0].Want("3", "TOY.GET", "k")
}

func (b *unlistedBed) explainsSilence(t *testing.T) {
	for _, server := range b.servers {
		testbed.DialRedis(t, server.Addr).Want("OK", "ACL", "SETUSER", "default", "-command")
	}
	c := b.dial(t, "default")
	requireErrorReply(t, c.Do("UNHEARD.OF", "k"), "a server refused COMMAND INFO: NOPERM")
	c.Want("0", "MYSCARD", "none") // so the flood has not evicted it
}
