package chaos

import (
	"flag"
	"log"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

var (
	seed      = flag.Uint64("seed", 6, "decides the faults and the requests")
	duration  = flag.Duration("duration", 8*time.Second, "how long to go on starting rounds of faults, up to an hour")
	protocols = flag.String("protocol", "redis,memcached", "what to run, each with a fleet of its own: redis, memcached or replicated")
)

func TestMain(m *testing.M) {
	if len(os.Args) == 4 && os.Args[1] == "serve" {
		log.Print(hostLibrary(os.Args[3]))
		return
	}
	testbed.Main(m)
}

func TestChaos(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("each proxy finds its own links to the servers through /proc")
	}
	if *duration > time.Hour {
		t.Fatal("the history is kept in memory: run for an hour at most, and again with another seed")
	}
	for name := range strings.SplitSeq(*protocols, ",") {
		o := options{name: name, protocol: protocol.Name(name), seed: *seed, duration: *duration}
		if o.isReplicated() {
			o.protocol = protocol.Memcached
		} else if o.protocol != protocol.Redis && o.protocol != protocol.Memcached {
			t.Fatalf("-protocol %q: want redis, memcached or replicated", name)
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, o)
		})
	}
}
