package e2e

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// redisTwins are one real server and a proxy over three more, which a client
// should not be able to tell apart.
type redisTwins struct {
	t           *testing.T
	real, proxy string
	servers     []*testbed.RedisConn // the real one, then the shards
}

func startRedisTwins(t *testing.T) *redisTwins {
	twins := &redisTwins{t: t}
	var addrs []string
	for range 4 {
		addr := testbed.Redis(t, "--databases", "1").Addr
		addrs = append(addrs, addr)
		twins.servers = append(twins.servers, testbed.DialRedis(t, addr))
	}
	routing := testbed.Routing(testbed.RedisPool("main", addrs[1:]...).With("placement: slots"))
	twins.real, twins.proxy = addrs[0], testbed.StartProxy(t, testbed.ProxyConfig{Routing: routing}).Addr("main")
	return twins
}

// serversOwnWords is what differs between servers: HELLO's id, built-in modules and
// Valkey's name and version, and the end of an error that newer ones leave out.
var serversOwnWords = regexp.MustCompile(`\$2\r\nid\r\n:\d+\r\n|` +
	`(\$6\r\nvalkey\r\n\$7\r\nversion\r\n\$\d+\r\n[\d.]+|\$5\r\nredis\r\n\$7\r\nversion\r\n\$5\r\n7\.2\.4)\r\n|` +
	`\$7\r\nmodules\r\n(\*0|\*1\r\n(?s:.*?)\$4\r\nargs\r\n\*0)\r\n|, with args beginning with: \r\n`)

// play empties the servers, sends the pieces, half-closes, and returns all that comes back.
func (twins *redisTwins) play(addr string, pieces ...string) string {
	for _, server := range twins.servers {
		server.Want("OK", "FLUSHALL")
	}
	conn := testbed.Dial(twins.t, addr)
	defer conn.Close()
	for i, piece := range pieces {
		if i > 0 {
			// This only makes separate reads likely; the answer must not depend on it.
			time.Sleep(50 * time.Microsecond)
		}
		if _, err := conn.Write([]byte(piece)); err != nil {
			return conn.Rest() // closed on broken framing
		}
	}
	if half, ok := conn.Conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite() // fails if the peer has closed already
	}
	return serversOwnWords.ReplaceAllString(conn.Rest(), "\r\n")
}

// judges is false for input on which Valkey departs from Redis, which the proxy follows.
func (twins *redisTwins) judges(input string) bool {
	departures := []string{"GET 'a'b", "*3\r?", respPipeline("MULTI", "MULTI")}
	return !slices.ContainsFunc(departures, func(d string) bool { return strings.Contains(input, d) }) ||
		twins.servers[0].Info("server_name") != "valkey"
}

// compare requires the proxy to answer input as the real server does, whole and
// cut in two at each of the offsets.
func (twins *redisTwins) compare(input string, offsets []int) {
	twins.t.Helper()
	if !twins.judges(input) {
		return
	}
	want := twins.play(twins.real, input)
	for _, cut := range append(offsets, len(input)) {
		if got := twins.play(twins.proxy, input[:cut], input[cut:]); got != want {
			same := 0
			for same < min(len(got), len(want)) && got[same] == want[same] {
				same++
			}
			from := max(0, same-40)
			twins.t.Errorf("%.300q cut at %d, from byte %d of the replies:\nproxy %.200q\nredis %.200q",
				input, cut, from, got[from:], want[from:])
			return
		}
	}
}

// respPipeline encodes commands, each given as space-separated words.
func respPipeline(commands ...string) string {
	var pipeline strings.Builder
	for _, command := range commands {
		pipeline.WriteString(testbed.Command(strings.Fields(command)...))
	}
	return pipeline.String()
}

func TestRedisDifferentialAtEveryCut(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	for _, input := range []string{
		// Order, with the proxy's own replies in between.
		respPipeline("SET z 1", "GET z", "PING", "GET z", "ECHO hi", "PING hi", "SELECT 0"),
		"SELECT x\nPING a b\nEXEC\nDISCARD\nRESET\nCLUSTER SLOTS\n",

		// Errors that leave the connection open.
		respPipeline("NOPE a", "MGET", "MSET a 1 b", "PING"),
		testbed.Command("A\r\nB") + testbed.Command("a\x00b", "c\x00d", "") + "PING\n",
		"OBJECT\nobject nope\nOBJECT ENCODING\nGeT\n",

		// Broken framing, which closes it.
		"*1\r\n$4\r\nPING\r\n*1\r\n:1\r\n",
		"SET a 1\nGET a\n*x\r\n",
		"*2\r\n$3\r\nGET\r\n$-1\r\n",
		"*1\r\n$536870913\r\n",
		"*1\r\n$+4\r\n",
		"*1\r\n$04\r\n",
		"*1\r\n\xff\r\n",
		"GET a\nGET \"a\n",
		"GET 'a'b\n",
		"POST / HTTP/1.1\r\n",

		// Valid but unusual.
		"PING\r\nPING\n\r\n*0\r\n*-1\r\n" + respPipeline("PING"),
		`SET q "a b\x41"` + "\r\nGET q\r\n" + `ECHO a'\'\n'` + "\n\vECHO a\vb\n" + `ECHO "\xg1\a\""` + "\n",
		"*3\r?$3\r?SET..$1\r\nk\n\n$1\r\nv??GET k\n",
		testbed.Command("sEt", "", "v") + testbed.Command("SET", "a\x00\r\nb", "w") + testbed.Command("MGET", "", "a\x00\r\nb"),
		testbed.Command("EVAL", "return {1,{2,{}},false,redis.status_reply('OK'),redis.error_reply('E x')}", "1", "k"),
		"EVAL \"return {err='oops'}\" 1 k\nLPOP none 2\n",
		respPipeline("SET z 1", "QUIT"),
		"SET h 1\nGET h\n*3\r\n$3\r\nSET\r\n$1\r\nh\r\n$5\r\nab",

		// Split and merged.
		"SET a 1\nMGET a none a\nEXISTS a a none\nDEL a a\nMSET d 1 d 2\nGET d\n",
		"MSET a 1 b 2 c 3\nRPUSH l x\nMGET c l b a\nEXISTS a b\nTOUCH a b c\nUNLINK a b l\n",

		// Scripts.
		"EVAL 'return 1' 0\nEVAL 'return 1' 2 k\nEVAL x -1\nEVAL x y\n",
		"EVALSHA " + strings.Repeat("0", 40) + " 1 k\n",
	} {
		var offsets []int
		for cut := 1; cut < len(input); cut++ {
			offsets = append(offsets, cut)
		}
		twins.compare(input, offsets)
	}
}

func TestRedisDifferentialOnLongInput(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	var readBack []string
	for i := range 20 {
		readBack = append(readBack, fmt.Sprint("SET o ", i), "GET o")
	}
	long := strings.Repeat("k", 20_000)
	for _, input := range []string{
		respPipeline(readBack...),
		respPipeline("SET "+long+" "+long, "MGET a "+long+" b "+long),
		respPipeline(long+" a "+long+" b", "NOPE"+strings.Repeat(" word", 40)),
		strings.Repeat("a", 64<<10+1),
		"EVAL \"return {ok=string.rep('x',70000)}\" 1 k\nPING\n",
	} {
		twins.compare(input, []int{1, len(input) / 2, len(input) - 1})
	}
}

// redisTemplates are commands with deterministic replies. K stands for any key,
// T for one of a group that shares a server, V for a value and N for a number.
var redisTemplates = strings.Split(`GET K,SET K V,SET K N,SET K V NX GET,SET K V EX 1000,APPEND K V,INCRBY K N,GETDEL K,`+
	`GETRANGE K N N,STRLEN K,TYPE K,PERSIST K,EXPIRE K 1000,MGET K,MGET K K K K K,MSET K V K V K V,DEL K K,UNLINK K K K,`+
	`EXISTS K K K,TOUCH K K,HSET K V V,HGET K V,HGETALL K,RPUSH K V V,LPOP K N,LRANGE K N N,SADD K N N,SCARD K,`+
	`ZADD K N V,ZSCORE K V,ZPOPMIN K N,SMEMBERS K,HMGET K V V,ZRANGE K 0 -1 WITHSCORES,XADD K N f V,XRANGE K - +,OBJECT ENCODING K,SORT K ALPHA,`+
	`RENAME T T,COPY T T,MSETNX T V T V,LMOVE T T LEFT RIGHT,SUNIONSTORE T T T,ZUNIONSTORE T 2 T T,LMPOP 2 T T LEFT,`+
	`XREAD STREAMS T T 0 0,SORT T ALPHA STORE T,EVAL return(KEYS) 2 T T V,PING,ECHO V,NOPE V,GET,MSET K V K`, ",")

func randomRedisCommand(random *rand.Rand) string {
	words := strings.Fields(redisTemplates[random.IntN(len(redisTemplates))])
	values := []string{"", "v", "7", "a b", "\r\n", "$-1\r\n", "\x00\xff", strings.Repeat("long", 500)}
	for i, word := range words {
		switch word {
		case "K":
			words[i] = fmt.Sprint([]string{"key", "{t}"}[random.IntN(2)], random.IntN(6))
		case "T":
			words[i] = fmt.Sprint("{t}", random.IntN(6))
		case "V":
			words[i] = values[random.IntN(len(values))]
		case "N":
			words[i] = fmt.Sprint(random.IntN(8) - 2)
		}
	}
	if random.IntN(5) > 0 {
		return testbed.Command(words...)
	}
	for i, word := range words {
		words[i] = strconv.Quote(word)
	}
	return strings.Join(words, " ") + "\r\n"
}

func TestRedisDifferentialOnGeneratedCommands(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 0))
		input := ""
		for i := range 100 {
			if i%25 == 0 {
				input += testbed.Command("HELLO", fmt.Sprint(2+random.IntN(2)))
			}
			input += randomRedisCommand(random)
		}
		twins.compare(input, []int{random.IntN(len(input)), random.IntN(len(input))})
		if t.Failed() {
			t.Fatalf("seed %d", seed)
		}
	}
}

// These are the places where the proxy must differ from one server, or where
// the replies alone do not show that it behaved.
func TestRedisRequestsThatMustNotRun(t *testing.T) {
	t.Parallel()
	twins := startRedisTwins(t)
	client := testbed.DialRedis(t, twins.proxy)

	for _, input := range []string{
		respPipeline("SET z 1", "QUIT", "SET z 2"),
		"SET z 1\n*3\r\n$3\r\nSET\r\n$1\r\nz\r\n$5\r\nab",
		"SET z 1\nHost: example\r\nSET z 2\n",
	} {
		twins.play(twins.proxy, input)
		client.Want("1", "GET", "z")
	}

	keys := strings.Fields("a b c d e f g h")
	for _, key := range keys {
		client.Want("1", "SADD", key, key)
	}
	for _, shard := range twins.servers[1:] {
		if len(shard.Keys()) == 0 {
			t.Fatal("a shard holds no key, so these tests do not span the pool")
		}
	}
	for _, command := range [][]string{{"SUNION"}, {"SDIFFSTORE"}, {"EVAL", "return 1", "8"}} {
		if reply := client.Do(slices.Concat(command, keys)...); !strings.HasPrefix(reply.Text, "CROSSSLOT ") {
			t.Errorf("%s across servers: %s", command[0], reply)
		}
	}
	client.Want("8", slices.Concat([]string{"EXISTS"}, keys)...)
}
