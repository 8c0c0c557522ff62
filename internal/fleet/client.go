package fleet

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/credentials"
)

const (
	noLeaderPause = 25 * time.Millisecond
	// flowWindow holds the largest plan. Left to size it, gRPC pings after every reply.
	flowWindow = 2 << 20
)

// callTimeout bounds one call to etcd, leaving time to try again within the lease.
func callTimeout(cfg config.Etcd) time.Duration {
	return min(max(cfg.LeaseTTL/3, time.Second), 3*time.Second)
}

// clientSettings has the newest password and certificates, so each session does.
// It fails only on this host's files.
func clientSettings(ctx context.Context, cfg config.Etcd) (settings clientv3.Config, err error) {
	settings = clientv3.Config{
		Context:     ctx,
		Endpoints:   cfg.Endpoints,
		Username:    cfg.Username,
		DialTimeout: callTimeout(cfg),
		Logger:      zap.NewNop(), // every failure comes back as an error
		DialOptions: []grpc.DialOption{
			grpc.WithChainUnaryInterceptor(explainTimeout, seekLeader),
			grpc.WithStaticStreamWindowSize(flowWindow), grpc.WithStaticConnWindowSize(flowWindow),
		},
	}
	if cfg.PasswordFile != "" {
		password, err := credentials.Secret{PasswordFile: cfg.PasswordFile}.Open()
		if err != nil {
			return settings, fmt.Errorf("etcd password_file: %w", err)
		}
		settings.Password = password.Current().Reveal()
	}
	if cfg.TLS != nil {
		if settings.TLS, err = cfg.TLS.Config(""); err != nil {
			return settings, fmt.Errorf("etcd tls: %w", err)
		}
		// gRPC ignores a tls.Config's name, and verifies each endpoint's host unless told this.
		if name := cfg.TLS.ServerName; name != "" {
			settings.DialOptions = append(settings.DialOptions, grpc.WithAuthority(name))
		}
	}
	return settings, nil
}

// explainTimeout keeps gRPC's reason for having no connection, such as a bad
// certificate, which etcd's client would reduce to "context deadline exceeded".
func explainTimeout(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, conn, options...)
	if failure := status.Convert(err); failure.Code() == codes.DeadlineExceeded && ctx.Err() != nil && failure.Message() != ctx.Err().Error() {
		return fmt.Errorf("%w: %s", ctx.Err(), failure.Message())
	}
	return err
}

func seekLeader(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	return withLeader(ctx, func(ctx context.Context) error { return invoke(ctx, method, req, reply, conn, options...) })
}

// withLeader has an etcd member with no leader refuse a call, which it would
// otherwise sit on, and tries the next. etcd's client would repeat only reads,
// but a write that was refused this way has not happened either. Every unary call
// passes through here; one that opens a stream must ask to.
func withLeader(ctx context.Context, call func(context.Context) error) error {
	for ctx = clientv3.WithRequireLeader(ctx); ; {
		err := call(ctx)
		if !errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader) {
			return err
		}
		select {
		case <-ctx.Done():
			return rpctypes.ErrNoLeader
		case <-time.After(noLeaderPause):
		}
	}
}
