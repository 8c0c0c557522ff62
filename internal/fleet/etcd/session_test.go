package etcd

import (
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestARestartOfEtcdBringsTheCheckForward(t *testing.T) {
	etcd := testbed.Etcd(t)
	etcd.PutRouting("so that the client has connected")
	s := &session{ctx: t.Context(), client: etcd.Client, verifyNow: wakeup.New()}
	go func() { _ = s.watchConnection() }()
	etcd.Restart()
	select {
	case <-s.verifyNow:
	case <-time.After(testbed.Patience):
		t.Fatal("no check was asked for")
	}
}
