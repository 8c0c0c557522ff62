package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/redis/go-redis/v9"

	"github.com/cacheproxy/cacheproxy/client"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestGoRedisWorksThroughAMember(t *testing.T) {
	t.Parallel()
	b := newBed(t, testbed.RedisPool("main", testbed.Redis(t).Addr, testbed.Redis(t).Addr))
	m, ctx := b.join(func(c *client.Config) { c.Loops = 2 }), t.Context()

	// go-redis writes a whole pipeline before it reads, and these fill a pipe many times over.
	large := strings.Repeat("v", 300_000)
	results, err := m.redis.Pipelined(ctx, func(p redis.Pipeliner) error {
		for i := range 8 {
			p.Set(ctx, fmt.Sprint("large", i), fmt.Sprint(large, i), 0)
			p.Get(ctx, fmt.Sprint("large", i))
		}
		return nil
	})
	b.must(err)
	for i := range 8 {
		if results[2*i+1].(*redis.StringCmd).Val() != fmt.Sprint(large, i) {
			t.Errorf("large value %d came back changed", i)
		}
	}

	subscription := m.redis.Subscribe(ctx, "news")
	defer subscription.Close()
	_, err = subscription.Receive(ctx)
	b.must(err)
	b.must(m.redis.Publish(ctx, "news", "extra").Err())
	if message, err := subscription.ReceiveMessage(ctx); err != nil || message.Payload != "extra" {
		t.Errorf("the subscriber got %v, %v", message, err)
	}

	wantError(t, m.redis.FlushAll(ctx).Err(), "flush")
	b.must(b.join(func(c *client.Config) { c.Pools[0].AllowFlush = true }).redis.FlushAll(ctx).Err())
	_, err = m.Dialer("other")(ctx, "", "")
	wantError(t, err, `pool "other": it is not in Config.Pools`)
}

func TestGoRedisDropsAConnectionThatEndedWhileIdle(t *testing.T) {
	t.Parallel()
	b := newBed(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	m := b.join()
	b.must(m.redis.Do(t.Context(), "QUIT").Err())
	testbed.Eventually(t, "the connection to end", func() bool { return m.metric("client_connections") == 0 })
	b.must(m.redis.Set(t.Context(), "k", "v", 0).Err())
}

func TestMembersReadEachOthersWritesThroughAReshard(t *testing.T) {
	t.Parallel()
	first, second := testbed.Redis(t), testbed.Redis(t)
	b := newBed(t, testbed.RedisPool("main", first.Addr))
	writer, reader := b.join(), b.join()
	ctx, stop := context.WithCancel(t.Context())
	var load sync.WaitGroup
	defer load.Wait()
	defer stop()
	for worker := range 2 {
		load.Go(func() {
			for i := 0; ctx.Err() == nil; i++ {
				key := fmt.Sprint("k", worker, ":", i%50)
				if writer.redis.Set(t.Context(), key, i, 0).Err() != nil {
					continue // held for too long, on a busy machine
				}
				if got, err := reader.redis.Get(t.Context(), key).Int(); errors.Is(err, redis.Nil) || err == nil && got != i {
					t.Errorf("%s was set to %d, and then read as %d (error: %v)", key, i, got, err)
					return
				}
			}
		})
	}
	testbed.Eventually(t, "keys to move", func() bool { return reader.metric("hits_total") > 200 })
	reader.awaitRevision(b.route(testbed.RedisPool("main", first.Addr, second.Addr)))
	hits := reader.metric("hits_total")
	testbed.Eventually(t, "reads after the move", func() bool { return reader.metric("hits_total") > hits+200 })
	if len(testbed.DialRedis(t, second.Addr).Keys()) == 0 {
		t.Error("no key moved")
	}
}

func TestAMemberLeadsOnlyWhileNoOtherCan(t *testing.T) {
	t.Parallel()
	pool := testbed.RedisPool("main", testbed.Redis(t).Addr)
	b := newBed(t, pool)
	first, second := b.join(), b.join()
	if !first.leads() || second.leads() {
		t.Fatal("the first member of a fleet does not lead it alone")
	}
	candidate := b.join(func(c *client.Config) { c.StandForLeader = true })
	testbed.Eventually(t, "the candidate to take over", func() bool { return candidate.leads() && !first.leads() && b.count("election/") == 1 })
	first.awaitRevision(b.route(pool.With("timeout: 20s")))

	b.must(candidate.Close())
	testbed.Eventually(t, "the first to lead again", first.leads)
	second.awaitRevision(b.route(pool.With("timeout: 21s")))
	b.must(first.Close())
	testbed.Eventually(t, "the second to lead", second.leads)
	second.awaitRevision(b.route(pool.With("timeout: 22s")))
}

func TestMembersKeepTheirOwnSecrets(t *testing.T) {
	t.Parallel()
	var members []*member
	for _, password := range []string{"one", "two"} {
		dir, server := t.TempDir(), testbed.Redis(t)
		file := filepath.Join(dir, "password")
		admin := testbed.DialRedis(t, server.Addr)
		admin.Want("OK", "ACL", "SETUSER", "app", "on", ">"+password, "~*", "&*", "+@all")
		admin.Want("OK", "ACL", "SETUSER", "default", "off")
		b := newBed(t, testbed.RedisPool("main", server.Addr).With("auth: {username: app, password_file: password}"))
		b.must(os.WriteFile(file, []byte(password), 0o600))
		_, err := b.tryJoin(b.config())
		wantError(t, err, `password_file "password" is outside`)
		members = append(members, b.join(func(c *client.Config) { c.Secrets.Dir = dir }))
	}
	members[0].must(members[0].redis.Set(t.Context(), "k", "v", 0).Err())
	members[0].must(members[0].Close())
	members[1].must(members[1].redis.Set(t.Context(), "k", "v", 0).Err())
}

func TestJoinSaysWhatIsWrong(t *testing.T) {
	t.Parallel()
	b := newBed(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	taken := b.join().registry
	for text, edit := range map[string]func(*client.Config){
		"etcd.endpoints: there must be": func(c *client.Config) { c.Etcd.Endpoints = nil },
		"etcd.lease_ttl: must be":       func(c *client.Config) { c.Etcd.LeaseTTL = time.Millisecond },
		"set both username":             func(c *client.Config) { c.Etcd.Username = "root" },
		"etcd tls":                      func(c *client.Config) { c.Etcd.TLS = &client.TLS{CAFile: filepath.Join(t.TempDir(), "none")} },
		"at least one of Config.Pools":  func(c *client.Config) { c.Pools = nil },
		"must be redis or memcached":    func(c *client.Config) { c.Pools[0].Protocol = "" },
		"in Config.Pools twice":         func(c *client.Config) { c.Pools = append(c.Pools, c.Pools[0]) },
		"Config.Loops":                  func(c *client.Config) { c.Loops = -1 },
		"Config.Registerer":             func(c *client.Config) { c.Registerer = taken },
		`needs pool "mian"`:             func(c *client.Config) { c.Pools[0].Name = "mian" },
		"makes a redis pool":            func(c *client.Config) { c.Pools[0].Protocol = client.Memcached },
	} {
		cfg := b.config()
		edit(&cfg)
		_, err := b.tryJoin(cfg)
		if wantError(t, err, text); errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("Join waited to say %q", text)
		}
	}
	if members := b.count("members/"); members != 1 {
		t.Errorf("after the failures, the fleet has %d members", members)
	}

	cfg, link := b.config(), testbed.StartRelay(t, etcd.Endpoints()[0])
	link.Cut()
	cfg.Etcd.Endpoints = []string{link.Addr}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := client.Join(ctx, cfg); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with no etcd, Join gave %v", err)
	}
}

func TestMembersShareARegistryAndALog(t *testing.T) {
	t.Parallel()
	b := newBed(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	b.must(err)
	defer log.Close()
	registry := prometheus.NewPedanticRegistry()
	join := func(name string) *member {
		m := b.join(func(c *client.Config) {
			c.Registerer = prometheus.WrapRegistererWith(prometheus.Labels{"member": name}, registry)
			c.Logger = slog.New(slog.NewTextHandler(log, nil)).With("member", name)
		})
		m.registry = registry
		return m
	}
	first, second := join("a"), join("b")
	b.must(errors.Join(first.redis.Set(t.Context(), "k", "v", 0).Err(), first.redis.Get(t.Context(), "k").Err(), second.redis.Get(t.Context(), "k").Err()))
	if hits := first.metric("hits_total"); hits != 2 {
		t.Errorf("two members show %v hits", hits)
	}
	b.must(first.Close())
	if again := join("a"); again.metric("hits_total") != 1 || again.metric("member_info") != 2 {
		t.Error("a closed member's metrics are still shown")
	}
	text, err := os.ReadFile(log.Name())
	if want := `level=INFO msg="registered with the fleet" member=b id=`; err != nil || !strings.Contains(string(text), want) {
		t.Errorf("the log lacks %s:\n%s", want, text)
	}
}

func TestCloseAnswersWhatWasSent(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	b := newBed(t, testbed.RedisPool("main", server.Addr))
	m := b.join()
	conn, err := m.Dialer("main")(t.Context(), "", "")
	b.must(err)
	defer conn.Close()
	server.Pause()
	_, err = conn.Write([]byte(testbed.Command("INCR", "n")))
	b.must(err)
	closed := make(chan error)
	go func() { closed <- m.Close() }()
	testbed.Eventually(t, "dials to fail", func() bool {
		_, err := m.Dialer("main")(t.Context(), "", "")
		return errors.Is(err, net.ErrClosed)
	})
	server.Resume()
	b.must(<-closed)
	if reply, err := io.ReadAll(conn); err != nil || string(reply) != ":1\r\n" {
		t.Errorf("got %q, %v", reply, err)
	}
	if left := b.count("members/") + b.count("roster/") + b.count("election/") + b.count("standby/"); left > 0 {
		t.Errorf("%d of its records are still in etcd", left)
	}
}
