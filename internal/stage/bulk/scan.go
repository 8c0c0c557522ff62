package bulk

import (
	"cmp"
	"context"
	"errors"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const scanCount = "1000"

var (
	errMigrating  = errors.New("it is migrating a slot")
	errUnresolved = errors.New("its address is not known yet")
)

// ScanAny is Scan for a server of either protocol. It fails if it may have missed a key.
func ScanAny(ctx context.Context, place routing.Place, visit func(keys [][]byte) error) error {
	if place.Pool.Unresolved(place.Server) || place.Pool.IsCluster() && place.Pool.ShardDigest() == 0 {
		return Blame(place, errUnresolved)
	}
	if place.Pool.Protocol == protocol.Memcached {
		return Scan(ctx, place, visit)
	}
	return scanRedis(ctx, place, visit)
}

func scanRedis(ctx context.Context, place routing.Place, visit func(keys [][]byte) error) error {
	server, err := Open(ctx, place)
	if err != nil {
		return err
	}
	defer server.Conn.Close()
	if err := checkNoMigration(ctx, server); err != nil {
		return err
	}
	for cursor := "0"; ; {
		reply, err := server.Conn.Command(ctx, "SCAN", cursor, "COUNT", scanCount)
		page := reply.Items()
		if len(page) != 2 {
			return server.Blame(cmp.Or(err, errors.New("its reply to a scan has no cursor")))
		}
		if err := visit(page[1].Words()); err != nil {
			return err
		}
		if cursor = page[0].Text(); cursor == "0" {
			return checkNoMigration(ctx, server)
		}
	}
}

// checkNoMigration fails while a Cluster may take a key from a node that has yet to be
// scanned to one that has been.
func checkNoMigration(ctx context.Context, server Server) error {
	if !server.Place.Pool.IsCluster() {
		return nil
	}
	nodes, err := server.Conn.Command(ctx, "CLUSTER", "NODES")
	if text := nodes.Text(); err == nil && (strings.Contains(text, "->-") || strings.Contains(text, "-<-")) {
		err = errMigrating
	}
	return server.Blame(err)
}
