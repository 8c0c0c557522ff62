package e2e

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// longOddKey is one that only the binary protocol can name.
var longOddKey = strings.Repeat("a b", 83)

// A binarySide is a server or a proxy, with the last token that it gave for each key.
type binarySide struct {
	*testbed.BinaryConn
	tokens map[string]uint64
}

// lastToken stands in a script for the side's own.
const lastToken = 1

// run returns the responses with what may differ taken out: the tokens' values, and the
// spaces with which a server may pad a counter.
func (s binarySide) run(script []testbed.Packet) []testbed.Packet {
	script = slices.Clone(script)
	for i := range script {
		if script[i].Opaque = uint32(i); script[i].CAS == lastToken {
			script[i].CAS = s.tokens[script[i].Key]
		}
	}
	responses := s.Burst(script...)
	for i := range responses {
		r := &responses[i]
		if r.CAS != 0 {
			s.tokens[script[r.Opaque].Key], r.CAS = r.CAS, lastToken
		}
		if r.Extras != "" {
			r.Value = strings.TrimRight(r.Value, " ")
		}
	}
	return responses
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func randomPacket(random *rand.Rand) (p testbed.Packet) {
	key := pick(random, "a", "b", "noreply", "c\r", "\xff\x01", binaryKey, longOddKey, longOddKey+"2", strings.Repeat("k", 250))
	value := pick(random, "", "1", "41", "text", "END\r\n", strings.Repeat("v", 3000))
	expiry := pick[uint32](random, 0, 0, 1000, 1000, 2_000_000_000, 3_000_000_000, 3_000_000) // the last is long past
	counter := pick(random, "counter", "the counter")
	switch random.IntN(12) {
	case 0, 1, 2:
		return testbed.Packet{Opcode: pick[byte](random, 0x00, 0x09, 0x0c, 0x0d), Key: pick(random, key, key, counter)}
	case 3:
		return testbed.Touch(pick[byte](random, 0x1c, 0x1d, 0x1e, 0x23, 0x24), key, expiry)
	case 4, 5, 6:
		p = testbed.Store(pick[byte](random, 0x01, 0x02, 0x03, 0x11, 0x12, 0x13), key, value, pick[uint32](random, 0, 7, math.MaxUint32), expiry)
	case 7:
		p = testbed.Packet{Opcode: pick[byte](random, 0x0e, 0x0f, 0x19, 0x1a), Key: key, Value: value}
	case 8:
		p = testbed.Packet{Opcode: pick[byte](random, 0x04, 0x14), Key: pick(random, key, counter)}
	case 9:
		p = testbed.Count(pick[byte](random, 0x05, 0x15), key, 3, 10, pick(random, expiry, math.MaxUint32))
	case 10:
		p = testbed.Count(pick[byte](random, 0x05, 0x06, 0x15, 0x16), counter,
			pick[uint64](random, 0, 7, math.MaxUint64), pick[uint64](random, 0, 100, math.MaxUint64), pick(random, expiry, math.MaxUint32))
	default:
		return pick(random, testbed.Packet{Opcode: 0x77, Value: value}, testbed.Packet{Opcode: testbed.OpStat, Key: "nonsense"},
			testbed.Packet{Opcode: testbed.OpMechanisms}, testbed.Packet{Opcode: testbed.OpLogIn, Key: "PLAIN", Value: "\x00a\x00b"})
	}
	return p.WithCAS(pick[uint64](random, 0, 0, 0, lastToken, lastToken, 1<<40))
}

func TestBinaryProtocol(t *testing.T) {
	t.Parallel()
	p, server := startOpenPool(t, testbed.MemcachedPool, testbed.Memcached), testbed.Memcached(t)
	addr := p.proxy.Addr("main")

	t.Run("answers as memcached does", func(t *testing.T) {
		direct, proxied := binarySide{testbed.DialBinary(t, server.Addr), map[string]uint64{}}, binarySide{testbed.DialBinary(t, addr), map[string]uint64{}}
		compare := func(script ...testbed.Packet) {
			t.Helper()
			if got, want := proxied.run(script), direct.run(script); !slices.Equal(got, want) {
				t.Fatalf("%v\n got %v\nwant %v", script, got, want)
			}
		}
		random := rand.New(rand.NewPCG(5, 6))
		for range 400 {
			script := make([]testbed.Packet, 8)
			for i := range script {
				script[i] = randomPacket(random)
			}
			for range random.IntN(6) {
				script = append(script, testbed.Packet{Opcode: pick[byte](random, testbed.OpGetQ, testbed.OpGetKQ), Key: script[random.IntN(8)].Key + pick(random, "", "", "x")})
				if last := &script[len(script)-1]; last.Key == "" || len(last.Key) > 250 {
					last.Key = "a"
				}
			}
			compare(script...)
		}

		// Around the largest item, only a set may cost the old value.
		const largest = 1<<20 - 60
		for _, size := range []int{largest, largest + 1, 1<<20 + 1} {
			value := strings.Repeat("v", size)
			for _, request := range []testbed.Packet{
				testbed.Store(testbed.OpSetQ, "a", value, 0, 0), testbed.Store(testbed.OpAdd, "a", value, 0, 0),
				testbed.Store(testbed.OpAdd, "a", value[3:], 1, 0), {Opcode: testbed.OpAppend, Key: "a", Value: value},
			} {
				compare(testbed.Store(testbed.OpSet, "a", "old", 0, 0), request, testbed.Packet{Opcode: testbed.OpGet, Key: "a"},
					testbed.Packet{Opcode: testbed.OpGetQ, Key: "b"}, testbed.Packet{Opcode: testbed.OpGetKQ, Key: "a"})
			}
		}
	})

	t.Run("hangs up as memcached does", func(t *testing.T) {
		noop := testbed.Packets(testbed.Packet{Opcode: testbed.OpNoOp})
		for _, input := range []string{
			testbed.Packets(testbed.Packet{Opcode: testbed.OpQuit, Opaque: 3}),
			testbed.Packets(testbed.Packet{Opcode: 0x17}),
			testbed.Packets(testbed.Packet{Opcode: testbed.OpGet}),
			testbed.Packets(testbed.Packet{Opcode: testbed.OpGetQ, Key: strings.Repeat("k", 251)}),
			testbed.Packets(testbed.Packet{Opcode: testbed.OpSet, Key: "a"}),
			noop[:3] + "\x01" + noop[4:] + "a",
			"get " + strings.Repeat("k", 30) + "\r\n",
		} {
			var heard []string
			for _, to := range []string{addr, server.Addr} {
				c := testbed.DialBinary(t, to)
				c.Burst()
				c.Send(input + noop)
				heard = append(heard, c.Rest())
			}
			if heard[0] != heard[1] {
				t.Errorf("%q:\n got %q\nwant %q", input, heard[0], heard[1])
			}
		}
	})

	t.Run("shares items with text", func(t *testing.T) {
		c, text := testbed.DialBinary(t, addr), testbed.DialMemcached(t, addr)
		for i := range 20 {
			key, odd := fmt.Sprint("shared", i), fmt.Sprint(binaryKey, i)
			token := c.Want(testbed.StatusOK, testbed.Store(testbed.OpSet, key, "1", 7, 0)).CAS
			wantMeta(t, text, fmt.Sprintf("VALUE %s 7 1 %d\r\n1\r\nEND", key, token), "gets "+key)
			wantMeta(t, text, "HD", "ms "+encodeKey(odd)+" 1 b", "2")
			c.WantValue(odd, "2")
		}
		wantTTL := func(request testbed.Packet, want int) {
			t.Helper()
			c.Want(testbed.StatusOK, request)
			if got := ttlOf(t, text, request.Key); got > want || got < want-100 {
				t.Errorf("%v left a TTL of %d, want %d", request, got, want)
			}
		}
		wantTTL(testbed.Count(testbed.OpIncrement, "timed", 1, 1, 1000), 1000)
		wantTTL(testbed.Count(testbed.OpIncrement, "timed", 1, 1, 2000), 1000)
		wantTTL(testbed.Touch(testbed.OpTouch, "timed", 3000), 3000)
		wantTTL(testbed.Touch(testbed.OpGAT, "timed", 4000), 4000)
		wantTTL(testbed.Store(testbed.OpReplace, "timed", "v", 0, 5000), 5000)
	})

	t.Run("keeps a long burst in order", func(t *testing.T) {
		var sets, gets []testbed.Packet
		for i, key := range reshardKeys("burst", 1000) {
			if gets = append(gets, testbed.Packet{Opcode: testbed.OpGetKQ, Key: key, Opaque: uint32(i)}); i%2 == 0 {
				sets = append(sets, testbed.Store(testbed.OpSetQ, key, key, 0, 0))
			}
		}
		hits := testbed.DialBinary(t, addr).Burst(slices.Concat(sets, gets)...)
		if !slices.EqualFunc(hits, sets, func(hit, set testbed.Packet) bool {
			return hit.Key == set.Key && hit.Value == set.Key && gets[hit.Opaque].Key == set.Key
		}) {
			t.Errorf("got %d responses, from %v", len(hits), hits[:min(len(hits), 3)])
		}
	})

	t.Run("names the cause of a refusal", func(t *testing.T) {
		c := testbed.DialBinary(t, p.closed)
		wantPrefix(t, c.Want(testbed.StatusDenied, testbed.Packet{Opcode: 0x18, Opaque: 1}).Value, "flush_all is refused: it needs allow")
		wantPrefix(t, c.Want(testbed.StatusInvalid, testbed.Store(testbed.OpSetQ, "__cacheproxy:x", "v", 0, 0)).Value, "keys that start with")
		stats := c.Burst(testbed.Packet{Opcode: testbed.OpStat, Opaque: 2})
		if end := (testbed.Packet{Opcode: testbed.OpStat, Opaque: 2}); stats[len(stats)-1] != end ||
			!slices.Contains(stats, testbed.Packet{Opcode: testbed.OpStat, Opaque: 2, Key: "servers", Value: "3"}) {
			t.Errorf("got %v", stats)
		}

		// One server's failure costs a burst only that server's keys.
		var gets []testbed.Packet
		for i, key := range reshardKeys("mixed", 30) {
			c.Set(key, "v")
			gets = append(gets, testbed.Packet{Opcode: testbed.OpGetKQ, Key: key, Opaque: uint32(i)})
		}
		lost := testbed.DialBinary(t, p.servers[0].Addr).Burst(gets...)
		p.servers[0].Kill()
		responses := c.Burst(gets...)
		for i, r := range responses {
			failed := slices.ContainsFunc(lost, func(hit testbed.Packet) bool { return hit.Opaque == r.Opaque })
			if r.Opaque != uint32(i) || failed != (r.Status == testbed.StatusTemporary) || !failed && r.Value != "v" {
				t.Errorf("response %d is %v", i, r)
			}
		}
		if len(responses) != len(gets) || len(lost) == 0 {
			t.Errorf("%d responses, and %d keys on the lost server", len(responses), len(lost))
		}

		for _, s := range p.servers[1:] {
			s.Kill()
		}
		wantPrefix(t, c.Want(testbed.StatusTemporary, testbed.Packet{Opcode: testbed.OpGetKQ, Key: "a", Opaque: 3}).Value, "server ")
		wantPrefix(t, c.Want(testbed.StatusTemporary, testbed.Store(testbed.OpSetQ, "a", "v", 0, 0)).Value, "server ")
	})
}

func ttlOf(t *testing.T, c *testbed.MemcachedConn, key string) (ttl int) {
	t.Helper()
	if _, err := fmt.Sscanf(c.Do("mg "+encodeKey(key)+" b t"), "HD t%d", &ttl); err != nil {
		t.Fatalf("the TTL of %q: %v", key, err)
	}
	return ttl
}

func TestBinaryStoresThatAServerFindsTooLargeKeepTheOldValue(t *testing.T) {
	t.Parallel()
	const limit, stored, tooLarge = 512 << 10, 0, 3
	small := []string{"-I", fmt.Sprint(limit)}
	theirs := testbed.DialBinary(t, testbed.Memcached(t, small...).Addr)
	ours := testbed.DialBinary(t, proxyOver(t, testbed.MemcachedPool("main", testbed.Memcached(t, small...).Addr)).Addr("main"))
	for _, c := range []*testbed.BinaryConn{theirs, ours} {
		const fits = limit - len("k") - 59
		c.Set("k", "old")
		for _, size := range []int{fits + 1, limit + 1000} {
			value := strings.Repeat("v", size)
			c.Want(tooLarge, testbed.Store(testbed.OpAdd, "k", value, 0, 0))
			c.Want(tooLarge, testbed.Store(testbed.OpReplace, "k", value, 0, 0))
			c.Want(tooLarge, testbed.Packet{Opcode: testbed.OpAppend, Key: "k", Value: value})
			c.Want(tooLarge, testbed.Packet{Opcode: testbed.OpPrepend, Key: "k", Value: value})
			c.WantValue("k", "old")
		}
		c.Want(tooLarge, testbed.Store(testbed.OpReplace, "k", strings.Repeat("v", fits), 1, 0))
		c.Want(stored, testbed.Store(testbed.OpReplace, "k", strings.Repeat("v", fits), 0, 0))
	}
}
