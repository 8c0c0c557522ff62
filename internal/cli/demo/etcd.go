package demo

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/cli/demo/localserver"
)

// startEtcd runs a one-member etcd that holds the first routing document.
func (d *demo) startEtcd(ctx context.Context) error {
	peerAddr, err := d.freeAddress()
	if err != nil {
		return err
	}
	server, err := localserver.Start(localserver.Etcd(d.Etcd, peerAddr))
	if err != nil {
		return err
	}
	d.servers = append(d.servers, server)

	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	client, err := clientv3.New(clientv3.Config{Endpoints: []string{d.Etcd}, Logger: zap.NewNop()})
	if err != nil {
		return err
	}
	defer client.Close()
	_, err = client.Put(ctx, routingKey, d.firstRouting())
	return err
}
