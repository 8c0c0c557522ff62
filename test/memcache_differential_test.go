package e2e

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/bradfitz/gomemcache/memcache"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	textcodec "github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// memcachedTwins is one real memcached and a proxy over several. Both get every
// script, so they always hold the same data.
type memcachedTwins struct {
	t             *testing.T
	direct, proxy string
	newParser     bool // the server is 1.6.40 or later
}

func startMemcachedTwins(t *testing.T) memcachedTwins {
	t.Helper()
	direct := testbed.Memcached(t).Addr
	return memcachedTwins{t: t, direct: direct, proxy: startShardedMemcached(t), newParser: hasNewParser(t, direct)}
}

func hasNewParser(t *testing.T, addr string) bool {
	t.Helper()
	version := make([]int, 3)
	if _, err := fmt.Sscanf(testbed.DialMemcached(t, addr).Do("version"), "VERSION %d.%d.%d", &version[0], &version[1], &version[2]); err != nil {
		t.Fatal(err)
	}
	return slices.Compare(version, []int{1, 6, 40}) >= 0
}

// memcachedOddities pass the proxy, but the newer parser reads them otherwise.
var memcachedOddities = regexp.MustCompile(`(?m) \+\d|^ |^delete noreply\r|^(in|de)cr \S+ -|^gats? \S+ *\r?$|[^\n]\z`)

// disputed reports whether the server cannot judge a script. memcached's parsers
// disagree on faulty lines, and the proxy answers them as the older does.
func (m memcachedTwins) disputed(script string) bool {
	if !m.newParser {
		return false
	}
	codec := textcodec.NewCodec(protocol.Limits{MaxValueSize: math.MaxInt32, MaxRequestSize: math.MaxInt32, MaxArguments: math.MaxInt32})
	var state protocol.ParseState
	var req protocol.Request
	for in, n := []byte(script), 1; n > 0 && !req.Rejected; in = in[n:] {
		n = codec.Parse(&state, in, &req)
	}
	return req.Rejected || memcachedOddities.MatchString(script)
}

// draw returns a random request that the server can judge.
func (m memcachedTwins) draw(random *rand.Rand, request func(*rand.Rand) string) string {
	for {
		if drawn := request(random); !m.disputed(drawn) {
			return drawn
		}
	}
}

func startShardedMemcached(t *testing.T) (addr string) {
	t.Helper()
	pool := testbed.MemcachedPool("main", testbed.Memcached(t).Addr, testbed.Memcached(t).Addr, testbed.Memcached(t).Addr)
	return testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool)}).Addr("main")
}

// These match what any two servers say differently.
var memcachedToken, memcachedVersion = regexp.MustCompile(`VALUE ([^ ]+ \d+ \d+ )\d+`), regexp.MustCompile(`VERSION \S+`)

// play sends a script in two pieces, half-closes and returns all the replies.
func (m memcachedTwins) play(addr, script string, cut int) string {
	m.t.Helper()
	c := testbed.Dial(m.t, addr)
	defer c.Close()
	// The version's reply shows that the first piece was read by itself.
	c.Send("version\r\n" + script[:cut])
	c.Line()
	c.Send(script[cut:])
	c.CloseWrite()
	return memcachedVersion.ReplaceAllString(memcachedToken.ReplaceAllString(c.Rest(), "VALUE $1#"), "VERSION #")
}

func (m memcachedTwins) compare(script string, cut int) {
	m.t.Helper()
	if m.disputed(script) {
		return
	}
	want, got := m.play(m.direct, script, 0), m.play(m.proxy, script, cut)
	if got != want {
		same := 0
		for same < min(len(got), len(want)) && got[same] == want[same] {
			same++
		}
		from := max(0, same-100)
		m.t.Fatalf("script %.2000q cut at %d; replies from byte %d:\n    proxy %.300q\nmemcached %.300q",
			script, cut, from, got[from:], want[from:])
	}
}

func (m memcachedTwins) compareAtEveryCut(script string) {
	m.t.Helper()
	for cut := range len(script) {
		m.compare(script, cut)
	}
}

func TestMemcachedDifferentialOddInput(t *testing.T) {
	t.Parallel()
	twins := startMemcachedTwins(t)
	for _, script := range []string{
		// A refused storage line, whose data then runs as a command.
		"set a\x00b 0 0 1\r\nx\r\nget none\r\n",
		"set a 0 99999999999999999999 1\r\nx\r\nget none\r\n",
		"set a b 0 0 1\r\nx\r\nget none\r\n",
		"set a 0 0 -1\r\n\x80\r\ncas a 0 0 1\r\nx\r\n",
		"set a 0 0 1\r\nabc\r\nget none\r\n",

		"set a 0 0 1 noreply\r\nx\r\nincr a 1 noreply\r\ndelete a noreply\r\nget a\r\n",
		"set a 0 0 1 noreply\r\nabc\r\nget none\r\n",
		"set noreply 0 0 1\r\nx\r\ndelete noreply\r\ntouch a noreply\r\n",

		"bogus\r\n\r\nget\r\nGET a\r\nget\ta\r\ngat\r\ngat 1\r\ngat x a\r\n",
		"delete a 0\r\ndelete a 1\r\ndelete a 0 0\r\ndelete a 0 0 noreply\r\n",
		"incr a\r\nincr a -1\r\nincr a +1 x\r\nincr a 18446744073709551616\r\n",
		"version foo bar\r\nverbosity\r\nverbosity 0\r\nverbosity 0 noreply\r\n",

		"get none\n  get  a  b \r\n",
		"set a 0 0 5\r\nEND\r\n\r\nget a none a\r\n",
		"set a 0 -1 1\r\nx\r\nget a\r\n",
		"set a 4294967295 0 0\r\n\r\ngets a\r\n",
		"set \x01\xff\r 0 0 1\r\nx\r\nget \x01\xff\r\r\n",
		"set n 0 0 20\r\n18446744073709551614\r\nincr n 1\r\nincr n 2\r\ndecr n 5\r\n",
		"get a\r\nset a 0 0 5\r\nab",
	} {
		twins.compareAtEveryCut(script)
	}
}

func TestMemcachedDifferentialLargeInput(t *testing.T) {
	t.Parallel()
	twins := startMemcachedTwins(t)
	longest := strings.Repeat("k", 250)
	store := func(command string, size int, suffix string) string {
		return fmt.Sprintf("set big 0 0 1\r\nx\r\n%s big 0 0 %d%s\r\n%s\r\nget big\r\n", command, size, suffix, strings.Repeat("v", size))
	}
	var sets, keys strings.Builder
	for i := range 3001 {
		if i%3 == 0 {
			fmt.Fprintf(&sets, "set key:%020d %d 0 1 noreply\r\nx\r\n", i, i)
		}
		fmt.Fprintf(&keys, " key:%020d", i)
	}
	for _, script := range []string{
		"set " + longest + " 0 0 1\r\nx\r\nget " + longest + "\r\n",
		"set k" + longest + " 0 0 1\r\nx\r\nget none\r\n",
		// This one comes first in its script, as memcached drops the replies before it.
		"get k" + longest + "\r\nget none\r\n",
		"delete k" + longest + "\r\nincr k" + longest + " 1\r\ntouch k" + longest + " 1\r\n",
		sets.String() + "get" + keys.String() + "\r\n",
		store("set", 500_000, ""),
		// The proxy forwards a value of exactly 1 MiB, and the backend refuses it.
		store("set", 1<<20, ""),
		store("set", 1<<20, " noreply"),
		store("set", 1<<20+1, ""),
		store("set", 1<<20+1, " noreply"),
		store("append", 1<<20+1, ""),
	} {
		twins.compare(script, 0)
		twins.compare(script, len(script)/2)
	}

	// Even one shard's share of this line would make memcached close the connection.
	want := twins.play(twins.direct, "get"+keys.String()+"\r\n", 0)
	if got := twins.play(twins.proxy, "gat 0"+keys.String()+"\r\n", 0); got != want {
		t.Errorf("gat of 3,001 keys:\n got %.300q\nwant %.300q", got, want)
	}
}

// randomMemcachedRequest writes one request, now and then a faulty one.
func randomMemcachedRequest(random *rand.Rand) string {
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	key := func() string { return fmt.Sprint("k", random.IntN(8)) }
	// No item expires while the test runs, except at once.
	exptime := func() string { return pick("0", "0", "0", "1000", "+1000", "-1", "soon") }
	end := pick("", "", "", "", " ", " noreply", " extra", " too many") + pick("\r\n", "\r\n", "\r\n", "\n")

	switch random.IntN(10) {
	case 0, 1, 2:
		line := pick("get", "get", "gets", "gat "+exptime(), "gats "+exptime())
		for range random.IntN(12) {
			line += pick(" ", " ", " ", "  ") + key()
		}
		return line + end
	case 3, 4, 5, 6:
		value := pick("", "x", "END\r\n", "get k1", "VALUE k2 0 1\r\n", "\x00\xff\x80", "a longer value")
		command, unique := pick("set", "set", "set", "add", "replace", "append", "prepend", "cas"), ""
		if command == "cas" {
			unique = " 18446744073709551615" // matches on no server
		}
		flags := pick("0", "0", "7", "007", "4294967295", "-1")
		return fmt.Sprintf("%s %s %s %s %d%s%s%s%s", command, key(), flags, exptime(), len(value), unique, end,
			value, pick("\r\n", "\r\n", "\r\n", "\r\n", "\r\n", "!!\r\n"))
	case 7:
		return "delete " + key() + pick("", "", " 0", " 5") + end
	case 8:
		return "touch " + key() + " " + exptime() + end
	default:
		// The counter keeps its number of digits: whether memcached pads a shorter
		// one depends on timing.
		return pick("set n 0 0 6\r\n500000\r\n", "") + pick("incr ", "decr ") + pick("n", "n", key()) + pick(" 1", " 12", " x") + end
	}
}

func TestMemcachedDifferentialGenerated(t *testing.T) {
	t.Parallel()
	twins := startMemcachedTwins(t)
	random := rand.New(rand.NewPCG(1, 2))
	script := func(requests int) string {
		var b strings.Builder
		for range requests {
			b.WriteString(twins.draw(random, randomMemcachedRequest))
		}
		return b.String()
	}
	for range 100 {
		long := script(100)
		twins.compare(long, random.IntN(len(long)))
	}
	for range 4 {
		twins.compareAtEveryCut(script(6))
	}
}

func TestMemcachedConnectionsThatEnd(t *testing.T) {
	t.Parallel()
	addr := startShardedMemcached(t)
	for script, want := range map[string]string{
		"set z 0 0 1\r\n1\r\nquit\r\nset z 0 0 1\r\n2\r\n": "STORED\r\n",
		"POST / HTTP/1.1\r\n\r\nset z 0 0 1\r\n3\r\n":      "",
		"get none\r\n" + strings.Repeat("x", 20_000):       "END\r\nCLIENT_ERROR line too long\r\n",
	} {
		c := testbed.Dial(t, addr)
		c.Send(script)
		if got := c.Rest(); got != want {
			t.Errorf("%.60q: got %q, want %q", script, got, want)
		}
	}
	if value, _ := testbed.DialMemcached(t, addr).Get("z"); value != "1" {
		t.Errorf("z is %q: a request ran after its connection had ended", value)
	}
}

func TestGomemcacheThroughTheProxy(t *testing.T) {
	t.Parallel()
	client := memcache.New(startShardedMemcached(t))
	client.Timeout = testbed.Patience
	defer client.Close()
	check := func(step string, err, want error) {
		t.Helper()
		if !errors.Is(err, want) {
			t.Fatalf("%s: got %v, want %v", step, err, want)
		}
	}
	item := func(key, value string) *memcache.Item {
		return &memcache.Item{Key: key, Value: []byte(value), Flags: 42}
	}

	check("Ping", client.Ping(), nil)
	check("Replace of nothing", client.Replace(item("a", "1")), memcache.ErrNotStored)
	check("Add", client.Add(item("a", "2")), nil)
	check("second Add", client.Add(item("a", "9")), memcache.ErrNotStored)
	check("Append", client.Append(item("a", "3")), nil)
	check("Prepend", client.Prepend(item("a", "1")), nil)
	check("Touch", client.Touch("a", 1000), nil)
	if n, err := client.Increment("a", 7); n != 130 {
		t.Fatalf("Increment: got %d, %v", n, err)
	}
	read, err := client.Get("a")
	check("Get", err, nil)
	read.Value = []byte("swapped")
	check("CompareAndSwap", client.CompareAndSwap(read), nil)
	check("stale CompareAndSwap", client.CompareAndSwap(read), memcache.ErrCASConflict)
	if got, err := client.GetAndTouch("a", 1000); err != nil || string(got.Value) != "swapped" || got.Flags != 42 {
		t.Fatalf("GetAndTouch: got %+v, %v", got, err)
	}
	check("Delete", client.Delete("a"), nil)
	check("second Delete", client.Delete("a"), memcache.ErrCacheMiss)

	keys := []string{"a"}
	for i := range 50 {
		key := fmt.Sprint("key:", i)
		check("Set", client.Set(item(key, key)), nil)
		keys = append(keys, key)
	}
	found, err := client.GetMulti(keys)
	check("GetMulti", err, nil)
	if len(found) != 50 {
		t.Errorf("GetMulti found %d of 50 keys", len(found))
	}
	for key, got := range found {
		if string(got.Value) != key {
			t.Errorf("%s holds %q", key, got.Value)
		}
	}
}
