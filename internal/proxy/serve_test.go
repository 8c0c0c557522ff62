package proxy_test

import (
	"net"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// serve runs a proxy in this process, and returns the address of its one pool.
func serve(t testing.TB, pool testbed.Pool, slowLog proxy.SlowLog, features ...stage.Feature) string {
	t.Helper()
	view, err := plan.Compile(&plan.Plan{Routing: plan.Document{Revision: 1, Text: testbed.Routing(pool)}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	var defaults config.Limits
	if _, err := yamlfile.Decode([]byte("{}"), &defaults); err != nil {
		t.Fatal(err)
	}
	var sampling func() stage.Sampling
	if len(features) > 0 {
		sampling = hotkey.NewDetector(time.Now()).Sampling
	}
	p, err := proxy.New(proxy.Options{
		Threads: 1, IOURing: true, Limits: defaults, Log: zap.NewNop(), SlowLog: slowLog,
		Sightings: top.New().Feed,
		Features:  func() []stage.Feature { return features },
		Sampling:  sampling,
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = p.Shutdown(t.Context()) })
	<-p.Apply(view)
	addr := testbed.UnixAddr(t) // fuzzing would use up the TCP ports
	socket, err := net.Listen(routing.SplitAddress(addr))
	if err != nil {
		t.Fatal(err)
	}
	p.Serve(socket, config.Listener{Protocol: protocol.Name(pool.Protocol), Pool: pool.Name})
	return addr
}
