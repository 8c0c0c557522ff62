package demo

import (
	"context"
	"net/url"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/server/v3/embed"
	"go.uber.org/zap"
)

// startEtcd runs a one-member etcd that holds the first routing document.
func (d *demo) startEtcd() (*embed.Etcd, error) {
	peerAddr, err := d.freeAddress()
	if err != nil {
		return nil, err
	}
	client, peer := []url.URL{{Scheme: "http", Host: d.Etcd}}, []url.URL{{Scheme: "http", Host: peerAddr}}
	cfg := embed.NewConfig()
	cfg.Dir = d.path("etcd")
	cfg.ListenClientUrls, cfg.AdvertiseClientUrls = client, client
	cfg.ListenPeerUrls, cfg.AdvertisePeerUrls = peer, peer
	cfg.InitialCluster = cfg.InitialClusterFromName(cfg.Name)
	cfg.TickMs, cfg.ElectionMs = 20, 200
	cfg.UnsafeNoFsync = true // the data ends with the demo
	cfg.ZapLoggerBuilder = embed.NewZapLoggerBuilder(zap.NewNop())

	etcd, err := embed.StartEtcd(cfg)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), startTimeout)
	defer cancel()
	select {
	case <-etcd.Server.ReadyNotify():
		_, err = etcd.Server.Put(ctx, &etcdserverpb.PutRequest{Key: []byte(routingKey), Value: []byte(d.firstRouting())})
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		etcd.Close()
		return nil, err
	}
	return etcd, nil
}
