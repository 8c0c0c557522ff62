package placement_test

import (
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestSlotMatchesRedis(t *testing.T) {
	redis := testbed.DialRedis(t, testbed.Redis(t, "--cluster-enabled", "yes", "--cluster-port", strings.Split(testbed.FreeAddr(t), ":")[1]).Addr)
	random := rand.New(rand.NewPCG(1, 2))
	for range 1000 {
		key := make([]byte, random.IntN(24))
		for i := range key {
			key[i] = []byte{'{', '}', 'a', byte(random.Uint32()), byte(random.Uint32())}[random.IntN(5)]
		}
		redis.Want(strconv.Itoa(placement.Slot(key)), "CLUSTER", "KEYSLOT", string(key))
	}
}
