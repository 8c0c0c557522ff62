package e2e

import (
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// These tests walk every command. A server's own ACL is the judge: it gives the
// proxy no more than the client should have, and logs each attempt to get more.

// harmless is all that a proxy needs of a server, leaving keys aside.
const harmless = "+@all -@admin -@dangerous +info +role +keys +sort +sort_ro +restore +config|get +client|unblock -move"

func startJudged(t *testing.T, acl string) (proxy string, judge *testbed.RedisConn) {
	server := testbed.Redis(t)
	judge = testbed.DialRedis(t, server.Addr)
	acl = strings.Replace(acl, "~*", "~[^_]*", 1) + " +get" // so that stamping ends at its first read
	judge.Want("OK", append([]string{"ACL", "SETUSER", "proxy", "on", ">" + accessPassword}, strings.Fields(acl)...)...)
	return proxyWithUsers(t, testbed.RedisPool("main", server.Addr).With("auth: {username: proxy, password_env: PW}")), judge
}

// wantNoDenial allows only for the proxy's reads of its stamp and summary.
func wantNoDenial(t *testing.T, judge *testbed.RedisConn) {
	t.Helper()
	for _, entry := range judge.Do("ACL", "LOG", "100").Items {
		if !stampDenial.MatchString(entry.String()) {
			t.Errorf("the server denied %s", entry)
		}
	}
}

var stampDenial = regexp.MustCompile(`reason key context toplevel object __cacheproxy:(stamp|plan):`)

// tableCommands reads the proxy's command table from the page that is generated from it.
func tableCommands(t *testing.T) (commands [][]string) {
	t.Helper()
	page, err := os.ReadFile("../docs/commands.md")
	if err != nil {
		t.Fatal(err)
	}
	_, table, _ := strings.Cut(string(page), "<!-- begin redis -->")
	table, _, _ = strings.Cut(table, "<!-- end redis -->")
	for _, row := range regexp.MustCompile("(?m)\\| `([^|]+)` \\|$").FindAllStringSubmatch(table, -1) {
		for name := range strings.SplitSeq(strings.ToLower(row[1]), "`, `") {
			commands = append(commands, strings.Fields(name))
		}
	}
	if len(commands) < 400 {
		t.Fatalf("found only %d commands", len(commands))
	}
	return slices.DeleteFunc(commands, endsConnection)
}

func endsConnection(command []string) bool {
	return slices.Contains([]string{"quit", "post", "host:"}, command[0])
}

// everyCommand is what the server knows, which may be more or less than the proxy does.
func everyCommand(t *testing.T, server *testbed.RedisConn) (commands [][]string) {
	t.Helper()
	for _, name := range server.Do("COMMAND", "LIST").Items {
		commands = append(commands, strings.Split(name.Text, "|"))
	}
	if len(commands) < 200 {
		t.Fatalf("found only %d commands", len(commands))
	}
	slices.SortFunc(commands, slices.Compare)
	return slices.DeleteFunc(commands, endsConnection)
}

// guessedRequests tries a command with many arguments, alone and in a transaction.
func guessedRequests(random *rand.Rand, command []string, forbidden string) string {
	vocabulary := append(strings.Fields("app:a app:a app:a app:a 1 1 2 -1 * STORE BY GET STREAMS LEFT MIN COUNT"), forbidden, forbidden)
	var requests strings.Builder
	for i := range 42 {
		words := slices.Clone(command)
		for range i % 7 {
			words = append(words, vocabulary[random.IntN(len(vocabulary))])
		}
		// After STORE STORE, the ACL takes for a key what the command takes for a syntax error.
		words = slices.CompactFunc(words, func(a, b string) bool { return a == "STORE" && b == a })
		if request := testbed.Command(words...); i%2 == 0 {
			requests.WriteString(request)
		} else {
			requests.WriteString("MULTI\r\n" + request + "EXEC\r\n")
		}
	}
	return requests.String()
}

// hiddenKeyForms name a key, K, where guessing would seldom put one.
var hiddenKeyForms = []string{
	"SORT app:l STORE app:d STORE K", "SORT app:l LIMIT 0 1 ALPHA STORE K", "SORT app:l BY store STORE K", "SORT app:l STORE\x00x K",
	"SORT app:l GET K*", "SORT_RO app:l BY K*", "GEORADIUS app:g 0 0 1 km STORE K", "GEORADIUSBYMEMBER app:g m 1 km COUNT 1 STOREDIST K",
	"GEOSEARCHSTORE K app:g FROMLONLAT 0 0 BYRADIUS 1 km", "GEOSEARCHSTORE app:g K FROMLONLAT 0 0 BYRADIUS 1 km",
	"XREAD COUNT 1 STREAMS app:s K 0 0", "XREAD BLOCK 1 STREAMS K $", "XREADGROUP GROUP streams app:s STREAMS K >",
	"ZUNIONSTORE app:d 2 app:z K", "ZINTERCARD 2 app:z K", "ZRANGESTORE app:d K 0 -1", "BITOP OR app:d app:a K", "COPY K app:d DB 0",
	"LMPOP 2 app:l K LEFT", "BLMPOP 1 2 app:l K LEFT", "BZMPOP 1 2 app:z K MIN", "BLMOVE app:l K LEFT LEFT 1", "MSETNX app:a 1 K 1", "WATCH app:a K",
}

func TestNoCommandReachesWhatAUserMayNot(t *testing.T) {
	t.Parallel()
	for user, test := range map[string]struct{ acl, forbidden, beyond string }{
		// The server takes a pattern only if it has the very same one.
		"app":     {"~app:* &app:* &app:a " + harmless + " -@scripting", "secret", "GET secret"},
		"reader":  {"~* &* " + harmless + " -@write -eval -evalsha -fcall -publish -spublish", "secret", "DEL secret"},
		"default": {"~[^_]* &* " + harmless + " +flushdb +flushall", protocol.ReservedPrefix + "k", "GET _"},
	} {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			addr, judge := startJudged(t, test.acl)
			judge.Want("OK", "MSET", test.forbidden, "hidden", "app:k", "v")
			changes, random := judge.Info("rdb_changes_since_last_save"), rand.New(rand.NewPCG(5, 5))
			scripts := []string{strings.ReplaceAll(strings.Join(hiddenKeyForms, "\n"), " K", " "+test.forbidden)}
			scripts[0] = respPipeline(strings.Split(scripts[0], "\n")...)
			for _, command := range everyCommand(t, judge) {
				scripts = append(scripts, guessedRequests(random, command, test.forbidden))
			}
			for _, script := range scripts {
				c := logIn(t, addr, user)
				c.Send(script)
				c.CloseWrite() // which ends a command that blocks
				if replies := c.Rest(); user != "reader" && strings.Contains(replies, "hidden") {
					t.Errorf("%.80q showed the value", script)
				}
				_ = c.Close()
			}
			wantNoDenial(t, judge)
			if user == "reader" && judge.Info("rdb_changes_since_last_save") != changes {
				t.Error("the reader changed something")
			}
			lastReply(logIn(t, addr, "default"), test.beyond)
			if len(judge.Do("ACL", "LOG").Items) == 0 {
				t.Error("the judge missed a request beyond its rules")
			}
		})
	}
}

// The table also has the commands of later servers and of modules, which no
// server here can judge.
func TestNoCommandOfTheTablePassesOnAnotherUsersKey(t *testing.T) {
	t.Parallel()
	var passed atomic.Int64
	addr := proxyWithUsers(t, testbed.RedisPool("main", testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
		if slices.Contains(args, "app:k") {
			passed.Add(1)
		}
		// These take names and patterns, and their replies hold nothing of another user's.
		if slices.Contains(args, "secret") && !slices.Contains([]string{"command", "scan", "keys"}, strings.ToLower(args[0])) {
			t.Errorf("the server got %q", args)
		}
		conn.WriteError("ERR scripted")
	})))
	for _, command := range tableCommands(t) {
		var requests strings.Builder
		for _, lead := range [][]string{nil, {"1"}, {"1", "1"}, {"STREAMS"}} {
			for n := range 8 {
				requests.WriteString(testbed.Command(slices.Concat(command, lead, slices.Repeat([]string{"secret"}, n))...))
			}
		}
		c := logIn(t, addr, "app")
		c.Send(requests.String() + testbed.Command(slices.Concat(command, []string{"app:k"})...))
		c.CloseWrite()
		c.Rest()
		_ = c.Close()
	}
	if passed.Load() < 50 {
		t.Errorf("only %d commands on the user's own key were passed on", passed.Load())
	}
}

func TestCommandsThatHarmAServerNeverReachIt(t *testing.T) {
	t.Parallel()
	addr, judge := startJudged(t, "~* &* +get +ping +info +role")
	c := logIn(t, addr, "default")
	for _, command := range []string{
		"CONFIG SET maxmemory 1", "CONFIG REWRITE", "DEBUG SLEEP 0", "SHUTDOWN NOSAVE", "REPLICAOF NO ONE", "SLAVEOF NO ONE", "FAILOVER ABORT",
		"MONITOR", "SYNC", "SAVE", "BGSAVE", "ACL WHOAMI", "MODULE LIST", "SWAPDB 0 1", "MOVE k 1", "SCRIPT KILL", "SCRIPT DEBUG YES",
		"CLIENT KILL TYPE normal", "CLIENT PAUSE 1", "CLIENT REPLY SKIP", "WAIT 1 0",
	} {
		wantLast(t, c, "(error) ERR '…' is not supported by this proxy: …", command)
		wantLast(t, c, "(error) EXECABORT …", "MULTI", "SET k 1", command, "EXEC")
	}
	c.Want("(nil)", "GET", "k")
	wantNoDenial(t, judge)
}
