package etcd

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	grpccredentials "google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

const (
	// tokenTrust is how long a token is kept while etcd is not seen to take it. An
	// etcd that was restored does not refuse a token from its future, but hangs.
	tokenTrust = 5 * time.Second
	// etcd hashes a password whether or not its caller still waits, so the wait
	// doubles each time that it was too short.
	minLoginWait = 5 * time.Second
	maxLoginWait = 80 * time.Second
	// maxRefusalPause is the longest before a refused password is tried again.
	maxRefusalPause = 30 * time.Second
)

// A login keeps one etcd token for all of a process's connections. The client
// library would log in for each connection and each stream, a renewal of the
// lease among them, and every login costs etcd a bcrypt check and a write.
type login struct {
	username string
	password *credentials.Source[credentials.Password]
	token    atomic.Pointer[token]

	turn    chan struct{} // full during a login; guards the rest
	wait    time.Duration
	refusal refusal
}

type token struct {
	text       string // empty while etcd has authentication off
	acceptedAt atomic.Pointer[time.Time]
}

func (t *token) accepted() { t.acceptedAt.Store(new(time.Now())) }

func (t *token) trusted() bool { return t != nil && time.Since(*t.acceptedAt.Load()) < tokenTrust }

type refusal struct {
	password string
	until    time.Time
	pauses   *backoff.ExponentialBackOff
}

func newLogin(username string, password *credentials.Source[credentials.Password]) *login {
	pauses := backoff.NewExponentialBackOff()
	pauses.Multiplier, pauses.MaxInterval = 2, maxRefusalPause
	return &login{username: username, password: password, turn: make(chan struct{}, 1), wait: minLoginWait, refusal: refusal{pauses: pauses}}
}

// ensure returns a token worth sending, and logs in if there is none.
func (l *login) ensure(ctx context.Context, conn *grpc.ClientConn) (*token, error) {
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if t := l.token.Load(); t.trusted() {
		return t, nil
	}
	password := l.password.Current().Reveal()
	if password == l.refusal.password && time.Now().Before(l.refusal.until) {
		return nil, rpctypes.ErrGRPCAuthFailed
	}
	waiting, cancel := context.WithTimeout(ctx, l.wait)
	defer cancel()
	var reached peer.Peer
	reply, err := pb.NewAuthClient(conn).Authenticate(waiting, &pb.AuthenticateRequest{Name: l.username, Password: password},
		grpc.WaitForReady(true), grpc.Peer(&reached))
	switch answer := rpctypes.Error(err); {
	case err == nil, errors.Is(answer, rpctypes.ErrAuthNotEnabled):
		t := &token{text: reply.GetToken()}
		t.accepted()
		l.token.Store(t)
		l.wait = minLoginWait
		l.refusal.pauses.Reset()
		return t, nil
	case errors.Is(answer, rpctypes.ErrAuthFailed):
		l.refusal.password, l.refusal.until = password, time.Now().Add(l.refusal.pauses.NextBackOff())
	case reached.Addr != nil && waiting.Err() != nil && ctx.Err() == nil && !errors.Is(answer, rpctypes.ErrNoLeader):
		l.wait = min(2*l.wait, maxLoginWait)
	}
	return nil, err
}

// around makes a call, and once more with a new token if etcd refused the old.
// A nil login just makes the call.
func (l *login) around(ctx context.Context, conn *grpc.ClientConn, call func() error) error {
	if l == nil {
		return call()
	}
	for retried := false; ; retried = true {
		t, err := l.ensure(ctx, conn)
		if err != nil {
			return err
		}
		if err = call(); retried || !refusesToken(err) {
			return err
		}
		l.token.CompareAndSwap(t, nil)
	}
}

func refusesToken(err error) bool {
	err = rpctypes.Error(err)
	return errors.Is(err, rpctypes.ErrInvalidAuthToken) || errors.Is(err, rpctypes.ErrAuthOldRevision) || errors.Is(err, rpctypes.ErrUserEmpty)
}

// intercept is around for every unary call. Only these prove a token good, since
// some releases of etcd renew a lease without looking at it. Nothing proves an
// empty one: once authentication is on, etcd takes a certificate's name instead.
func (l *login) intercept(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	if method == pb.Auth_Authenticate_FullMethodName {
		return invoke(ctx, method, req, reply, conn, options...)
	}
	return l.around(ctx, conn, func() error {
		t := l.token.Load()
		err := invoke(ctx, method, req, reply, conn, options...)
		if t != nil && t.text != "" && (err == nil || errors.Is(rpctypes.Error(err), rpctypes.ErrPermissionDenied)) {
			t.accepted()
		}
		return err
	})
}

// GetRequestMetadata implements gRPC's PerRPCCredentials. A login goes without
// the old token, for which etcd 3.4 would refuse it.
func (l *login) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	request, _ := grpccredentials.RequestInfoFromContext(ctx)
	metadata := map[string]string{}
	if t := l.token.Load(); t != nil && t.text != "" && request.Method != pb.Auth_Authenticate_FullMethodName {
		metadata[rpctypes.TokenFieldNameGRPC] = t.text
	}
	return metadata, nil
}

// RequireTransportSecurity implements gRPC's PerRPCCredentials.
func (*login) RequireTransportSecurity() bool { return false }
