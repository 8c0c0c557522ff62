package e2e

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestHandshakeMatchesRedis(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	for _, input := range []string{
		"HELLO\nGET none\nHELLO 3\nGET none\nHELLO\nGET none\nHELLO 2\nGET none\n",
		"HSET h f v\nHGETALL h\nHELLO 3\nHGETALL h\nMGET a b c d\nRESET\nHGETALL h\nMGET a b c d\n",
		"HELLO 4\nHELLO 1\nHELLO x\nHELLO 3 nope\nHELLO 3 AUTH user\nHELLO 3 SETNAME\nHELLO 3 SETNAME 'a b'\nGET none\n",
		"hello 3 setname x\nCLIENT GETNAME\nCLIENT SETNAME ''\nCLIENT GETNAME\nCLIENT SETNAME y\nRESET\nCLIENT GETNAME\n",
		"CLIENT SETNAME 'a b'\nCLIENT SETNAME \"\\xff\"\nCLIENT SETNAME\nCLIENT\nCLIENT MAINT_NOTIFICATIONS ON\n",
		"ROLE\nCLUSTER SLOTS\nCLUSTER INFO\nINFO cluster\nINFO nope\nHELLO 3\nROLE\nINFO CLUSTER\nINFO nope\n",
		"COMMAND COUNT\nCOMMAND INFO get nope\nCOMMAND GETKEYS mset a 1 b 2\nCOMMAND nope\nHELLO 3\nCOMMAND DOCS get\nCOMMAND INFO get\n",
		"CONFIG GET save\nCONFIG GET appendonl?\nCONFIG GET databases\nCONFIG GET nope\nHELLO 3\nCONFIG GET maxmemory-policy\nCONFIG GET nope\n",
	} {
		twins.compare(input, []int{len(input) / 2})
	}
}

func TestClientDescribesItself(t *testing.T) {
	t.Parallel()
	addr := proxyOver(t, testbed.RedisPool("main", testbed.Redis(t).Addr)).Addr("main")
	c := testbed.DialRedis(t, addr)
	id := c.Do("CLIENT", "ID").Text
	if other := testbed.DialRedis(t, addr).Do("CLIENT", "ID").Text; other == id {
		t.Errorf("two connections have the id %s", id)
	}
	c.Want("OK", "CLIENT", "SETNAME", "worker")
	c.Want("OK", "CLIENT", "SETINFO", "LIB-NAME", "lib")
	c.Want("OK", "CLIENT", "SETINFO", "lib-ver", "1.2")
	requireErrorReply(t, c.Do("CLIENT", "SETINFO", "color", "red"), "Unrecognized option 'color'")
	requireErrorReply(t, c.Do("CLIENT", "SETINFO", "lib-name", "a\nb"), "cannot contain")
	requireErrorReply(t, c.Do("CLIENT", "SETNAME", strings.Repeat("n", 1025)), "longer than 1024")
	c.Want("id="+id+" addr="+c.LocalAddr().String()+" name=worker db=0 cmd=client|info user=default resp=2 lib-name=lib lib-ver=1.2\n",
		"CLIENT", "INFO")
	c.Want("OK", "READONLY")
	c.Want("OK", "READWRITE")

	before := time.Now().Unix()
	if now, _ := strconv.ParseInt(c.Do("TIME").Items[0].Text, 10, 64); now < before || now > time.Now().Unix() {
		t.Errorf("TIME says %d at %d", now, before)
	}
}

func TestInfoPromisesOnlyWhatEveryServerGives(t *testing.T) {
	t.Parallel()
	claiming := func(info string) string {
		return testbed.ScriptedRedis(t, func(conn redcon.Conn, _ []string) { conn.WriteBulkString(info) })
	}
	proxy := proxyOver(t, testbed.RedisPool("main",
		claiming("redis_version:8.10.0\r\nmaxmemory_policy:noeviction\r\nused_memory:1\r\n"),
		claiming("redis_version:8.9.1\r\nmaxmemory_policy:allkeys-lru\r\nused_memory:20\r\n"),
		claiming("redis_version:10.0.0\r\nmaxmemory_policy:noeviction\r\nused_memory:300\r\n"),
	))
	c := testbed.DialRedis(t, proxy.Addr("main"))
	testbed.Eventually(t, "every server is heard", func() bool { return c.Info("used_memory") == "321" })
	for field, want := range map[string]string{
		"redis_version": "8.9.1", "maxmemory_policy": "allkeys-lru",
		"redis_mode": "standalone", "role": "master", "loading": "0", "cluster_enabled": "0",
	} {
		if got := c.Info(field); got != want {
			t.Errorf("%s is %q, want %q", field, got, want)
		}
	}
}

func TestHandshakeOutlivesServersAndHidesThem(t *testing.T) {
	t.Parallel()
	frozen, live := testbed.Redis(t), testbed.Redis(t, "--masterauth", "hunter2")
	// A handshake that waited out this timeout would fail the test.
	proxy := proxyOver(t, testbed.RedisPool("main", testbed.FreeAddr(t), frozen.Addr, live.Addr).With("timeout: 10m"))
	frozen.Pause()
	c := testbed.DialRedis(t, proxy.Addr("main"))
	if greeting := c.Do("HELLO", "2"); len(greeting.Items) != 14 {
		t.Fatalf("HELLO: %s", greeting)
	}
	version := testbed.DialRedis(t, live.Addr).Info("redis_version")
	testbed.Eventually(t, "INFO has the live server's version", func() bool { return c.Info("redis_version") == version })
	frozen.Resume()

	var parameters testbed.Reply
	testbed.Eventually(t, "CONFIG GET finds a server", func() bool {
		parameters = c.Do("CONFIG", "GET", "*")
		return !parameters.IsError()
	})
	if len(parameters.Items) != 12 {
		t.Errorf("CONFIG GET * shows %s", parameters)
	}
	c.Want("[]", "CONFIG", "GET", "masterauth", "requirepass", "dir", "[")
	if info := c.Do("INFO", "everything").Text; strings.Contains(info, "127.0.0.1") || strings.Contains(info, "/") {
		t.Errorf("INFO names an address or a path:\n%s", info)
	}
	if count := c.Do("COMMAND", "COUNT"); count.Type != ':' {
		t.Errorf("COMMAND COUNT with the first server down: %s", count)
	}
}
