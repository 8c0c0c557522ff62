package client_test

import (
	"context"
	"log"
	"os"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// etcd is shared. The examples have its default prefix, and each test another.
var etcd *clientv3.Client

func TestMain(m *testing.M) {
	check := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	var addrs [4]string
	for i := range addrs {
		port, err := localserver.ReservePort()
		check(err)
		defer port.Release()
		addrs[i] = port.Addr
	}
	for _, spec := range []localserver.Spec{localserver.Redis(addrs[0]), localserver.Memcached(addrs[1]), localserver.Etcd(addrs[2], addrs[3])} {
		server, err := localserver.Start(spec)
		check(err)
		defer server.Stop()
		defer server.Kill()
	}
	var err error
	etcd, err = clientv3.New(clientv3.Config{Endpoints: addrs[2:3], Logger: zap.NewNop()})
	check(err)
	defer etcd.Close()
	ctx, cancel := context.WithTimeout(context.Background(), testbed.Patience)
	defer cancel()
	_, err = etcd.Put(ctx, testbed.Prefix+"/routing", testbed.Routing(testbed.RedisPool("sessions", addrs[0]), testbed.MemcachedPool("pages", addrs[1])))
	check(err)
	check(os.Setenv("ETCD", addrs[2]))
	m.Run()
}
