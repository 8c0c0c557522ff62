package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestReplicatedWriteTakesOnlyTheStepsItNeeds(t *testing.T) {
	t.Parallel()
	b := newLoneZoneBed(t, map[string]*testbed.Server{"a1": testbed.Memcached(t, "-I", "1k", "-o", "slab_chunk_max=512")}, []string{"a1", "b1"})
	c, primary, follower := b.dial(0), b.direct("a1"), b.direct("b1")
	key := b.keyOwnedBy("a1", "k")
	counted := func(server *testbed.MemcachedConn, name string) (n int) {
		_, rest, _ := strings.Cut(server.Do("stats"), "STAT "+name+" ")
		if _, err := fmt.Sscan(rest, &n); err != nil {
			t.Fatal(err)
		}
		return n
	}
	item := func(server *testbed.MemcachedConn, key string) (content string, ttl int) {
		words := strings.Fields(server.Do("mg " + key + " t f v"))
		if words[0] == "EN" {
			return "", 0
		}
		_, _ = fmt.Sscanf(words[2], "t%d", &ttl)
		return strings.Join(words[3:], " "), ttl
	}

	t.Log("whether or not it is read back, the follower gets what the primary has")
	date := time.Now().Unix() + 500
	for _, write := range [][2]string{
		{"set K 7 0 3", "one"}, {"set K 4294967295 500 4", "a\r\nb"}, {"set K 0 2592000 0", ""}, {fmt.Sprint("set K 1 ", date, " 1"), "d"},
		{"set K 0 -1 1", "x"}, {"ms K 2", "ms"}, {"ms K 2 T500 F9 c k Oo", "mt"}, {"ms K 1 MA", "+"}, {"ms K 1 ME", "e"}, {"ms K 1 MS F3", "s"},
		{"ms K 1 C1", "c"}, {fmt.Sprint("ms K 1 T", date), "d"}, {"set K 0 0 2000", strings.Repeat("x", 2000)},
	} {
		c.Do(strings.Replace(write[0], "K", key, 1), write[1])
		got, ttl := item(follower, key)
		want, life := item(primary, key)
		if got != want || (ttl < 0) != (life < 0) || ttl > life || ttl < life-10 {
			t.Errorf("after %s the follower has %.20q for %d s, and the primary %.20q for %d s", write[0], got, ttl, want, life)
		}
	}

	t.Log("a rewrite is not read back, and soon puts no placeholder")
	const rewrites = 200 // which dwarf the probes and stamps
	value := strings.Repeat("v", 800)
	read, stores := counted(primary, "bytes_written"), counted(follower, "cmd_set")
	for range rewrites {
		b.setAll(0, []string{key}, value)
	}
	if read, stores = counted(primary, "bytes_written")-read, counted(follower, "cmd_set")-stores; read >= rewrites*len(value) || stores >= 3*rewrites/2 {
		t.Errorf("%d sets read %d bytes from the primary, and made %d writes to the follower", rewrites, read, stores)
	}
	fresh := []string{b.keyOwnedBy("a1", "new")}
	b.setAll(0, fresh, "v")
	b.wantStored(fresh, "v")
}
