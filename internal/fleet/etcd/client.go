package etcd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	noLeaderPause = 25 * time.Millisecond
	// flowWindow holds the largest plan. Left to size it, gRPC pings after every reply.
	flowWindow = 2 << 20
)

var steadyRedial = backoff.Config{BaseDelay: time.Second, Multiplier: 1, Jitter: 0.2, MaxDelay: time.Second}

// A dialer makes a process's connections to etcd.
type dialer struct {
	config  config.Etcd
	keyring *credentials.Keyring
	login   *login // nil without a password
}

// newDialer fails only on this host's files.
func newDialer(cfg config.Etcd, keyring *credentials.Keyring) (dialer, error) {
	d := dialer{config: cfg, keyring: keyring}
	if cfg.PasswordFile != "" {
		password, err := credentials.Secret{PasswordFile: cfg.PasswordFile}.Open(keyring)
		if err != nil {
			return d, fmt.Errorf("etcd password_file: %w", err)
		}
		d.login = newLogin(cfg.Username, password)
	}
	_, err := d.settings(context.Background())
	return d, err
}

// timeout bounds one call to etcd, leaving time to try again within the lease.
func (d dialer) timeout() time.Duration {
	return min(max(d.config.LeaseTTL/3, time.Second), 3*time.Second)
}

// dial returns a client that lasts until ctx ends. It logs in first if need be,
// as that may take longer than a call is given.
func (d dialer) dial(ctx context.Context) (*clientv3.Client, error) {
	settings, err := d.settings(ctx)
	if err != nil {
		return nil, err
	}
	client, err := clientv3.New(settings)
	if err != nil || d.login == nil {
		return client, err
	}
	client.Watcher = separateWatches{client.Watcher}
	if _, err := d.login.ensure(ctx, client.ActiveConnection()); err != nil {
		_ = client.Close()
		return nil, rpctypes.Error(err)
	}
	return client, nil
}

// settings has the newest certificates, so each session does.
func (d dialer) settings(ctx context.Context) (settings clientv3.Config, err error) {
	cfg := d.config
	settings = clientv3.Config{
		Context:     ctx,
		Endpoints:   cfg.Endpoints,
		DialTimeout: d.timeout(),
		Logger:      zap.NewNop(), // every failure comes back as an error
		DialOptions: []grpc.DialOption{grpc.WithStaticStreamWindowSize(flowWindow), grpc.WithStaticConnWindowSize(flowWindow)},
	}
	if d.login != nil {
		settings.DialOptions = append(settings.DialOptions, grpc.WithPerRPCCredentials(d.login), grpc.WithChainUnaryInterceptor(d.login.intercept),
			// A login may wait long, and must find etcd as soon as a new session would.
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: steadyRedial, MinConnectTimeout: d.timeout()}))
	}
	settings.DialOptions = append(settings.DialOptions, grpc.WithChainUnaryInterceptor(explainTimeout, requireLeader))
	if cfg.TLS != nil {
		if settings.TLS, err = cfg.TLS.Config(d.keyring, ""); err != nil {
			return settings, fmt.Errorf("etcd tls: %w", err)
		}
		// gRPC ignores a tls.Config's name, and verifies each endpoint's host unless told this.
		if name := cfg.TLS.ServerName; name != "" {
			settings.DialOptions = append(settings.DialOptions, grpc.WithAuthority(name))
		}
	}
	return settings, nil
}

// separateWatches gives each watch a stream of its own, which the library does
// for distinct metadata. A shared stream keeps the token that it was opened with,
// and etcd refuses new watches on it once that has expired.
type separateWatches struct{ clientv3.Watcher }

func (w separateWatches) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	return w.Watcher.Watch(metadata.AppendToOutgoingContext(ctx, "cacheproxy-watch", fleet.Nonce()), key, options...)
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

func requireLeader(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	return withLeader(ctx, func(ctx context.Context) error { return invoke(ctx, method, req, reply, conn, options...) })
}

// withLeader has an etcd member with no leader refuse a call, which it would
// otherwise sit on, and tries the next. etcd's client would repeat only reads,
// but a write that was refused this way has not happened either. Every unary call
// passes through here; one that opens a stream must ask to.
func withLeader(ctx context.Context, call func(context.Context) error) error {
	for ctx = clientv3.WithRequireLeader(ctx); ; {
		err := call(ctx)
		// A stream that is refused before its first message is sent gives only EOF.
		if !errors.Is(rpctypes.Error(err), rpctypes.ErrNoLeader) && !errors.Is(err, io.EOF) {
			return err
		}
		if wakeup.Sleep(ctx, noLeaderPause); ctx.Err() != nil {
			return rpctypes.ErrNoLeader
		}
	}
}
