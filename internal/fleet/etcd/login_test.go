package etcd

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

type loginBed struct {
	*testing.T
	etcd *testbed.EtcdServer
	dialer
}

// newLoginBed has an etcd whose root has the password "sesame", and a dialer that gives password.
func newLoginBed(t *testing.T, password string) *loginBed {
	t.Parallel()
	b := &loginBed{T: t, etcd: testbed.Etcd(t, "--bcrypt-cost", "4")}
	_, addErr := b.etcd.Client.UserAdd(t.Context(), "root", "sesame")
	_, roleErr := b.etcd.Client.UserGrantRole(t.Context(), "root", "root")
	_, err := b.etcd.Client.AuthEnable(t.Context())
	b.must(errors.Join(addErr, roleErr, err))
	b.dialer = b.dialerWith(password)
	return b
}

func (b *loginBed) dialerWith(password string) dialer {
	file := filepath.Join(b.TempDir(), "password")
	b.must(os.WriteFile(file, []byte(password), 0o600))
	d, err := newDialer(config.Etcd{Endpoints: []string{b.etcd.Addr}, Username: "root", PasswordFile: file}, nil)
	b.must(err)
	return d
}

func (b *loginBed) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *loginBed) client() *clientv3.Client {
	b.Helper()
	client, err := b.dial(b.Context())
	b.must(err)
	b.Cleanup(func() { _ = client.Close() })
	return client
}

// use writes a key, sees that by a watch that stays open, and renews a lease.
func (b *loginBed) use(client *clientv3.Client) {
	b.Helper()
	ctx, cancel := context.WithTimeout(b.Context(), testbed.Patience)
	b.Cleanup(cancel)
	put, err := client.Put(ctx, "key", "")
	b.must(err)
	if seen := <-client.Watch(ctx, "key", clientv3.WithRev(put.Header.Revision)); len(seen.Events) != 1 {
		b.Fatalf("the watch gave %d events and the error %v", len(seen.Events), seen.Err())
	}
	lease, err := client.Grant(ctx, 60)
	b.must(err)
	_, err = client.KeepAliveOnce(ctx, lease.ID)
	b.must(err)
}

func (b *loginBed) wantLogins(want float64) {
	b.Helper()
	if got := b.etcd.Calls("Authenticate"); got != want {
		b.Fatalf("%v logins, want %v", got, want)
	}
}

func TestOneLoginServesEveryConnectionAndStream(t *testing.T) {
	b := newLoginBed(t, "sesame")
	b.use(b.client())
	b.use(b.client())
	b.wantLogins(1)
}

func TestARefusedTokenIsReplacedForCallsAndNewWatches(t *testing.T) {
	b := newLoginBed(t, "sesame")
	client := b.client()
	b.use(client)
	_, err := client.UserChangePassword(t.Context(), "root", "sesame") // which revokes the token
	b.must(err)
	b.use(client)
	b.wantLogins(2)
}

func TestALoginIsRepeatedWhileAuthenticationIsOff(t *testing.T) {
	b := newLoginBed(t, "sesame")
	_, err := b.client().AuthDisable(t.Context())
	b.must(err)
	b.login.token.Store(nil)
	client := b.client()
	since := b.login.token.Load().acceptedAt.Load()
	if b.use(client); b.login.token.Load().acceptedAt.Load() != since {
		t.Fatal("calls renewed the trust in an empty token, so it would outlive the enabling of authentication")
	}
}

func TestATokenThatEtcdHangsOnIsGivenUp(t *testing.T) {
	b := newLoginBed(t, "sesame")
	fromTheFuture := &token{text: "restored.999999999"}
	fromTheFuture.acceptedAt.Store(new(time.Now().Add(-tokenTrust)))
	b.login.token.Store(fromTheFuture)
	b.use(b.client())
}

func TestARefusedPasswordWaitsButANewOneDoesNot(t *testing.T) {
	b := newLoginBed(t, "wrong")
	b.login.refusal.pauses.InitialInterval = time.Hour
	for range 3 {
		if _, err := b.dial(t.Context()); !errors.Is(err, rpctypes.ErrAuthFailed) {
			t.Fatalf("a wrong password gave %v", err)
		}
	}
	b.wantLogins(1)
	b.login.password = b.dialerWith("sesame").login.password
	b.use(b.client())
}

func TestLoginWaitsLongerOnlyForAnEtcdThatItReached(t *testing.T) {
	b := newLoginBed(t, "sesame")
	relay := testbed.StartRelay(t, b.etcd.Addr)
	b.config.Endpoints = []string{relay.Addr}
	conn := b.client().ActiveConnection()
	const brief = 100 * time.Millisecond
	b.login.wait = brief
	b.login.token.Store(nil)
	relay.Stall()
	if _, err := b.login.ensure(t.Context(), conn); err == nil || b.login.wait != 2*brief {
		t.Fatalf("after a stall the wait is %v, with the error %v", b.login.wait, err)
	}
	ended, cancel := context.WithTimeout(t.Context(), brief/10)
	defer cancel()
	if _, err := b.login.ensure(ended, conn); err == nil || b.login.wait != 2*brief {
		t.Fatalf("after its caller left the wait is %v, with the error %v", b.login.wait, err)
	}
	relay.Cut()
	if _, err := b.dial(t.Context()); err == nil || b.login.wait != 2*brief {
		t.Fatalf("with no connection the wait is %v, with the error %v", b.login.wait, err)
	}
}
