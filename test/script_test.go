package e2e

import (
	"crypto/sha1"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// Scripts here have no spaces, so that they fit respPipeline.
const (
	smallIncrement = "return(redis.call('INCR',KEYS[1]))"
	countLibrary   = "#!lua name=counting\n" +
		"redis.register_function('count', function(keys) return redis.call('INCR', keys[1]) end)\n" +
		"redis.register_function('mimic', function(keys) redis.call('INCR', keys[1]) return {err='ERR Function not found'} end)"
)

// scriptPadding makes a script too large to go along with every EVALSHA.
var (
	scriptPadding  = "--" + strings.Repeat("x", 5000)
	largeIncrement = smallIncrement + scriptPadding
)

func scriptSHA(script string) string { return fmt.Sprintf("%x", sha1.Sum([]byte(script))) }

func incrementByScript(b *reshardBed, script string) func(*testbed.RedisConn, string) (bool, error) {
	sha := scriptSHA(script)
	for proxy := range b.proxies {
		testbed.DialRedis(b, b.addr(proxy)).Want(sha, "SCRIPT", "LOAD", script)
	}
	return func(c *testbed.RedisConn, key string) (bool, error) {
		reply, err := c.Try("EVALSHA", sha, "1", key)
		if reply.IsError() {
			err = fmt.Errorf("EVALSHA: %s", reply)
		}
		return err == nil, err
	}
}

func TestScriptsMatchOneRedis(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	small, large, unknown := scriptSHA(smallIncrement), scriptSHA(largeIncrement), scriptSHA("unknown")
	twins.compare(respPipeline(
		"EVAL return(1) 0", "EVAL return(1) 2 k", "EVAL return(1) -1", "EVALSHA "+unknown+" 1 a", "EVALSHA short 0",
		"SCRIPT LOAD (", "EVAL ( 0", "SCRIPT EXISTS "+scriptSHA("("),
		"EVAL "+smallIncrement+" 1 a", "EVALSHA "+small+" 1 b", "EVALSHA "+strings.ToUpper(small)+" 1 c", "EVALSHA_RO "+small+" 1 c",
		"SCRIPT LOAD "+largeIncrement, "EVALSHA "+large+" 1 a", "EVALSHA "+large+" 0", "SCRIPT EXISTS "+small+" "+unknown+" "+large+" x",
		"MULTI", "EVALSHA "+large+" 1 a", "EVALSHA "+unknown+" 1 a", "FCALL nothing 1 a", "EXEC",
		"FCALL nothing 0", "FUNCTION DELETE nothing", "FUNCTION LOAD broken", "FUNCTION LIST", "FUNCTION LIST what",
	)+testbed.Command("FUNCTION", "LOAD", countLibrary)+testbed.Command("FUNCTION", "LOAD", countLibrary)+
		respPipeline("FCALL count 1 a", "FCALL_RO count 1 b", "FCALL mimic 1 c", "GET c", "FUNCTION DELETE counting", "FCALL count 1 a"), nil)
}

func TestScriptsReachServersThatLackThem(t *testing.T) {
	b := startTxnBed(t, "")
	c := b.client()
	for _, script := range []string{smallIncrement, largeIncrement} {
		call := "EVALSHA " + scriptSHA(script) + " 1 b"
		c.Do("EVAL", script, "1", "a")
		b.restart(0, "b")
		// The SET must not pass a call that has to be sent again.
		c.Send(respPipeline(call, call, "SET b 10", call, "GET b"))
		c.Expect(":1\r\n:2\r\n+OK\r\n:11\r\n$2\r\n11\r\n")
		b.direct(0).Want("OK", "SCRIPT", "FLUSH")
		wantLast(t, c, "[1]", "SCRIPT EXISTS "+scriptSHA(script))
		wantLast(t, c, "[12]", "MULTI", call, "EXEC")
	}

	other := testbed.DialRedis(t, testbed.StartProxy(t, b.config).Addr("main"))
	testbed.Eventually(t, "another proxy to run the script", func() bool {
		return other.Do("EVALSHA", scriptSHA(smallIncrement), "1", "c").Text == "1"
	})
}

func TestScriptsThatAnswerNoScriptRunOnce(t *testing.T) {
	c := startTxnBed(t, "").client()
	const noScript = "NOSCRIPT No matching script. Please use EVAL."
	for answer, argument := range map[string]string{"'" + noScript + "'": "", "ARGV[1]": noScript} {
		sha := c.Do("SCRIPT", "LOAD", "redis.call('INCR',KEYS[1]) return {err="+answer+"}"+scriptPadding).Text
		c.Want("(error) "+noScript, "EVALSHA", sha, "1", "a", argument)
		c.Want("1", "GETDEL", "a")
	}
}

func TestScriptsAndFunctionsAreFlushedOnlyIfAllowed(t *testing.T) {
	b := startTxnBed(t, "flush")
	c, sha := b.client(), scriptSHA(smallIncrement)
	c.Want(sha, "SCRIPT", "LOAD", smallIncrement)
	c.Want("counting", "FUNCTION", "LOAD", countLibrary)
	dump := c.Do("FUNCTION", "DUMP").Text

	b.config.Listeners = nil
	plain := testbed.DialRedis(t, testbed.StartProxy(t, b.config).Addr("main"))
	for _, flush := range []string{"SCRIPT FLUSH", "FUNCTION FLUSH", "FUNCTION RESTORE dump FLUSH"} {
		wantLast(t, plain, "(error) ERR …allow: [flush]", flush)
	}
	wantLast(t, c, "(error) NOSCRIPT …", "SCRIPT FLUSH", "EVALSHA "+sha+" 1 a")
	wantLast(t, c, "(error) ERR Function not found", "FUNCTION FLUSH", "FCALL count 1 a")
	c.Want("OK", "FUNCTION", "RESTORE", dump)
	for server := range b.servers {
		b.direct(server).Want("[0]", "SCRIPT", "EXISTS", sha)
		b.direct(server).Want("1", "FCALL", "count", "1", "k")
	}
}

func TestFunctionsReachARestartedServer(t *testing.T) {
	b := startTxnBed(t, "")
	c := b.client()
	c.Want("counting", "FUNCTION", "LOAD", countLibrary)
	b.restart(0, "b")
	wantLast(t, c, "[[library_name counting …", "FUNCTION LIST")
	wantLast(t, c, "2", "FCALL count 1 b", "FCALL COUNT 1 b")
	b.restart(0, "b")
	wantLast(t, c, "[1]", "MULTI", "FCALL count 1 b", "EXEC")
	b.direct(1).Want("OK", "FUNCTION", "FLUSH")
	c.Want("OK", "FUNCTION", "DELETE", "counting")
	wantLast(t, c, "(error) ERR Function not found", "FCALL count 1 b")
}

func TestScriptsWithNoKeysSpreadOverServersThatAreUp(t *testing.T) {
	b := startTxnBed(t, "")
	c := b.client()
	for server := range b.servers {
		b.direct(server).Want("OK", "SET", "which", strconv.Itoa(server))
	}
	b.direct(0).Send(testbed.Command("SHUTDOWN", "NOSAVE"))
	testbed.Eventually(t, "only the other two to answer", func() bool {
		answers := map[string]int{}
		for range 40 {
			answers[c.Do("EVAL", "return redis.call('GET','which')", "0").Text]++
		}
		return answers["1"] > 0 && answers["2"] > 0 && len(answers) == 2
	})
	c.Want(scriptSHA("return 2"), "SCRIPT", "LOAD", "return 2")
}

func TestFunctionsReachASharedServerOnce(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	c := testbed.DialRedis(t, testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(
		testbed.RedisPool("main", server.Addr).With(`prefixes: {"other:": other}`),
		testbed.RedisPool("other", server.Addr).With("database: 1"),
	)}).Addr("main"))
	c.Want("counting", "FUNCTION", "LOAD", countLibrary)
	dump := c.Do("FUNCTION", "DUMP").Text
	c.Want("OK", "FUNCTION", "DELETE", "counting")
	c.Want("OK", "FUNCTION", "RESTORE", dump)
	c.Want("1", "FCALL", "count", "1", "other:k")
}
