package failover

import (
	"testing"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestLoadingFailsAProbeAndAFullServerPasses(t *testing.T) {
	for reply, passes := range map[string]bool{
		"LOADING Redis is loading the dataset in memory": false,
		"ERR max number of clients reached":              true,
	} {
		addr := testbed.ScriptedRedis(t, func(conn redcon.Conn, _ []string) { conn.WriteError(reply) })
		server := &monitor{target: pool.Target{Network: "tcp", Address: addr, Protocol: protocol.Redis}}
		if err := server.ping(t.Context(), testbed.Patience); (err == nil) != passes {
			t.Errorf("a probe answered with %q gave %v", reply, err)
		}
		server.client.Close()
	}
}
