package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// The proxy in zone b asks its own zone for many keys at once, and each may turn out differently.
func TestReplicatedReadGoesOnOnlyForTheKeysThatNeedIt(t *testing.T) {
	b := newZoneBed(t, 2, []string{"a1", "b1"}, patientPool)
	c, follower := b.dial(1), b.direct("b1")
	key := func(name string) string { return b.keyOwnedBy("a1", name) }
	held, evicted, filling, absent, empty := key("held"), key("evicted"), key("filling"), key("absent"), key("empty")
	const value = "ends as a reply does\r\nEND\r\n\r\n"
	item := func(key, value string) string { return fmt.Sprintf("VALUE %s 0 %d\r\n%s\r\n", key, len(value), value) }
	for _, k := range []string{held, evicted, filling} {
		c.Set(k, value)
	}
	c.Set(empty, "")
	follower.Do("delete " + evicted)
	follower.Do(fmt.Sprintf("set %s %d 0 0", filling, uint32(store.PlaceholderFlags)), "")

	all := strings.Join([]string{held, evicted, absent, filling, empty, held}, " ")
	c.Send("get " + all + "\r\n")
	c.Expect(item(held, value) + item(evicted, value) + item(filling, value) + item(empty, "") + item(held, value) + "END\r\n")
	if got := b.proxies[1].Metric("cacheproxy_replica_fallbacks_total"); got != 3 {
		t.Errorf("%v keys went on to the other zone, want 3", got)
	}
	c.Send(fmt.Sprintf("mg %s v\r\nmg %s v q\r\nmg %s v\r\nmn\r\n", filling, absent, empty))
	c.Expect(fmt.Sprintf("VA %d\r\n%s\r\nVA 0\r\n\r\nMN\r\n", len(value), value))

	for _, k := range []string{held, filling} { // one token is the follower's, and one the primary's
		token := strings.Fields(c.Do("gets " + k + " " + absent))[4]
		if reply := c.Do("cas "+k+" 0 0 1 "+token, "c"); reply != "STORED" {
			t.Errorf("cas of %s gave %q", k, reply)
		}
	}

	// The write must wait for both reads to finish on the second server.
	c.Send(fmt.Sprintf("get %[1]s\r\nget %[2]s %[1]s\r\nset %[1]s 0 0 1\r\nn\r\nget %[1]s\r\n", absent, empty))
	c.Expect("END\r\n" + item(empty, "") + "END\r\nSTORED\r\n" + item(absent, "n") + "END\r\n")

	b.servers["b1"].Kill()
	c.Send("get " + held + " " + evicted + "\r\n")
	c.Expect(item(held, "c") + item(evicted, value) + "END\r\n")
}
