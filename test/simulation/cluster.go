package simulation

import (
	"fmt"
	"slices"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/internal/fleet/leader"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

const poolName = "main"

// A cluster is the real servers, which runs use one after another.
type cluster struct {
	*dialect
	servers []*server
	// parsed has the routing documents by text, since one costs more than a run.
	parsed  map[string]leader.Parsed
	packets chan *packet
}

// A server is one connection to a real one.
type server struct {
	name  string
	addr  string
	relay string
	hung  bool // it runs nothing, and keeps its data
	conn  *testbed.Conn
	codec protocol.Codec
	chunk [4 << 10]byte
}

func startCluster(t testing.TB, d *dialect) *cluster {
	c := &cluster{dialect: d, parsed: map[string]leader.Parsed{}, packets: make(chan *packet)}
	for i := range overlapServers {
		spec := localserver.Redis
		if d.protocol == protocol.Memcached {
			spec = localserver.Memcached
		}
		addr := testbed.Start(t, spec(testbed.UnixAddr(t))).Addr
		c.servers = append(c.servers, &server{name: fmt.Sprint("s", i), addr: addr, conn: testbed.Dial(t, addr), codec: d.newCodec()})
		c.startRelay(t, c.servers[i])
	}
	return c
}

func (c *cluster) addrs() (addrs []string) {
	for _, s := range c.servers {
		addrs = append(addrs, s.addr)
	}
	return addrs
}

func (c *cluster) serverAt(addr string) *server {
	return c.servers[slices.IndexFunc(c.servers, func(s *server) bool { return s.addr == addr })]
}

func (c *cluster) owner(view *plan.View, key string) *server {
	pool := view.Table.Pool(poolName)
	return c.serverAt(pool.Servers[pool.Place([]byte(key))].Address)
}

func (c *cluster) reset() {
	for _, s := range c.servers {
		s.hung = false
		c.empty(s)
	}
}

func (c *cluster) empty(s *server) {
	s.conn.Send(c.wipe)
	s.conn.Expect(c.wiped)
}

func (c *cluster) stores(s *server, key string) bool {
	if c.protocol == protocol.Redis {
		return string(s.do(testbed.Command("EXISTS", key), protocol.Single)) == ":1\r\n"
	}
	return string(s.do("mg "+key+"\r\n", protocol.Meta)) != "EN\r\n"
}

// exchange makes one round trip.
func (s *server) exchange(wire []byte, x *protocol.Exchange) (reply []byte) {
	must(s.conn.Write(wire))
	for scanned := 0; ; {
		reply = append(reply, s.chunk[:must(s.conn.Read(s.chunk[:]))]...)
		n, done, err := s.codec.Scan(x, reply[scanned:])
		if scanned += must(n, err); done && scanned < len(reply) {
			panic(fmt.Sprintf("%q drew more than one reply: %q", wire, reply))
		} else if done {
			return reply
		}
	}
}

// do goes behind the fleet's back.
func (s *server) do(wire string, shape protocol.Shape, keys ...string) []byte {
	x := protocol.Exchange{Shape: shape}
	for _, key := range keys {
		x.AddKey([]byte(key))
	}
	return s.exchange([]byte(wire), &x)
}
