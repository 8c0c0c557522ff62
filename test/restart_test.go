package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A lineage is a proxy and the processes that restarts make of it. Its grace
// outlasts the test, so an old process ends only because its clients have left.
type lineage struct {
	*testbed.Proxy
	t *testing.T
}

func startLineage(t *testing.T, config testbed.ProxyConfig) lineage {
	t.Helper()
	config.Extra = "pid_file: pid\nrestart_grace: 10m\n" + config.Extra
	l := lineage{testbed.StartProxy(t, config), t}
	// Successors are not this test's children, but stay in the first one's group.
	t.Cleanup(func() { _ = syscall.Kill(-l.Pid(), syscall.SIGKILL) })
	return l
}

func (l lineage) pidFile() string { return filepath.Join(filepath.Dir(l.ProcessFile), "pid") }

func (l lineage) serving() int {
	l.t.Helper()
	text, err := os.ReadFile(l.pidFile())
	pid, _ := strconv.Atoi(string(text))
	if err != nil || pid <= 1 {
		l.t.Fatalf("the pid file has %q: %v", text, err)
	}
	return pid
}

// signal sends a signal to the serving process, and waits for one more log line
// with the text.
func (l lineage) signal(signal syscall.Signal, text string) {
	l.t.Helper()
	before := strings.Count(l.Log(), text)
	if err := syscall.Kill(l.serving(), signal); err != nil {
		l.t.Fatal(err)
	}
	l.awaitLogged(before+1, text)
}

func (l lineage) awaitLogged(times int, text string) {
	l.t.Helper()
	testbed.Eventually(l.t, "the log to say "+text, func() bool { return strings.Count(l.Log(), text) >= times })
}

func (l lineage) restart() {
	l.t.Helper()
	l.signal(syscall.SIGUSR2, "a successor has taken over")
}

// editProcessFile replaces text in the file, and returns how to undo that.
func (l lineage) editProcessFile(from, to string) (undo func()) {
	l.t.Helper()
	write := func(text string) {
		if err := os.WriteFile(l.ProcessFile, []byte(text), 0o600); err != nil {
			l.t.Fatal(err)
		}
	}
	text, err := os.ReadFile(l.ProcessFile)
	if err != nil || !strings.Contains(string(text), from) {
		l.t.Fatalf("no %q in the process file: %v", from, err)
	}
	write(strings.Replace(string(text), from, to, 1))
	return func() { write(string(text)) }
}

// A knock is one request on a connection of its own.
type knock struct{ addr, request, want string }

func (k knock) try() error {
	network, address := routing.SplitAddress(k.addr)
	conn, err := net.DialTimeout(network, address, testbed.Patience)
	if err != nil {
		return err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(testbed.Patience))
	// The pause keeps a connection open and silent at most moments, which is the
	// kind that a careless handover drops.
	time.Sleep(5 * time.Millisecond)
	if _, err := io.WriteString(conn, k.request); err != nil {
		return err
	}
	got := make([]byte, len(k.want))
	if _, err := io.ReadFull(conn, got); err != nil || string(got) != k.want {
		return errors.Join(fmt.Errorf("got %q, want %q", got, k.want), err)
	}
	return nil
}

// keepKnocking fails the test on any knock that goes unanswered. It returns a
// way to wait for some more of each, and a way to stop.
func keepKnocking(t *testing.T, knocks ...knock) (more, stop func()) {
	ctx, cancel := context.WithTimeout(t.Context(), 4*testbed.Patience)
	answered := make([]atomic.Int64, len(knocks))
	var knocking sync.WaitGroup
	for i, k := range knocks {
		knocking.Go(func() {
			for ctx.Err() == nil {
				if err := k.try(); err != nil {
					t.Errorf("connection %d to %s: %v", answered[i].Load()+1, k.addr, err)
					return
				}
				answered[i].Add(1)
			}
		})
	}
	stop = func() { cancel(); knocking.Wait() }
	t.Cleanup(stop)
	return func() {
		for i := range answered {
			goal := answered[i].Load() + 3
			testbed.Eventually(t, "more connections", func() bool { return t.Failed() || answered[i].Load() >= goal })
		}
	}, stop
}

func TestRestartRefusesNoConnection(t *testing.T) {
	t.Parallel()
	redis, etcd, unix := testbed.Redis(t), testbed.Etcd(t), testbed.UnixAddr(t)
	testbed.DialRedis(t, redis.Addr).Want("OK", "SET", "k", "v")
	etcd.PutRouting(testbed.Routing(testbed.RedisPool("main", redis.Addr), testbed.MemcachedPool("pages", testbed.Memcached(t).Addr)))
	l := startLineage(t, testbed.ProxyConfig{Etcd: etcd.Addr, EtcdExtra: neverExpires, Listeners: []testbed.Listener{
		{Protocol: "redis", Pool: "main"}, {Protocol: "redis", Pool: "main", Addr: unix}, {Protocol: "memcached", Pool: "pages"},
	}})
	more, stop := keepKnocking(t,
		knock{l.Addr("main"), "GET k\r\n", "$1\r\nv\r\n"},
		knock{unix, "GET k\r\n", "$1\r\nv\r\n"},
		knock{l.Addr("pages"), "set k 0 0 1\r\nv\r\n", "STORED\r\n"},
		knock{l.Admin, "GET /readyz HTTP/1.1\r\nHost: " + l.Admin + "\r\n\r\n", "HTTP/1.1 200"},
	)
	more()

	taken := testbed.Redis(t).Addr
	for _, fault := range []struct{ from, to, cause string }{
		{"threads:", "thraeds:", "thraeds"},
		{"pool: \"pages\"", "pool: absent", "absent"},
		{l.Addr("pages"), taken, "address already in use"},
	} {
		undo := l.editProcessFile(fault.from, fault.to)
		l.signal(syscall.SIGUSR2, "restart failed")
		undo()
		if l.serving() != l.Pid() || !strings.Contains(l.Log(), fault.cause) {
			t.Fatalf("after a restart with %s, process %d serves; want %d, and the cause in the log", fault.to, l.serving(), l.Pid())
		}
		more()
	}

	for round := 1; round <= 2; round++ {
		old := l.serving()
		l.restart()
		if l.serving() == old {
			t.Fatal("the pid file still names the old process")
		}
		l.awaitLogged(2+round, `"stopped"`) // two of the failed successors got as far
		more()
	}
	if err := l.Wait(testbed.Patience); err != nil {
		t.Errorf("the first process: %v", err)
	}

	stop()
	l.signal(syscall.SIGTERM, `"stopped"`)
	for _, path := range []string{strings.TrimPrefix(unix, "unix:"), l.pidFile()} {
		if _, err := os.Lstat(path); err == nil {
			t.Errorf("%s outlived the last process", path)
		}
	}
}

func TestRestartKeepsTheOldProcessInTheFleetWhileItServes(t *testing.T) {
	f := newFleetBed(t)
	f.etcd.PutRouting(f.routingTo("a"))
	l := startLineage(t, testbed.ProxyConfig{Etcd: f.etcd.Addr, EtcdExtra: neverExpires})
	old := testbed.DialRedis(t, l.Addr("main"))
	old.Want("a", "GET", "whereami")
	l.restart()

	// A barrier that did not wait for the old process would let it read a stale server.
	l.AwaitRevision(f.etcd.PutRouting(f.routingTo("b")))
	old.Want("b", "GET", "whereami")
	if members := f.status(l.Proxy).Members; len(members) != 2 || strings.Contains(l.Log(), "dead predecessor") {
		t.Fatalf("the members are %v, want both processes on their own leases", members)
	}

	// A further restart waits until the first process has gone.
	l.signal(syscall.SIGUSR2, "restarting")
	_ = old.Close()
	l.awaitLogged(2, "a successor has taken over")
	testbed.Eventually(t, "the old processes to leave", func() bool { return len(f.status(l.Proxy).Members) == 1 })
	f.moveTo("a", l.Proxy)
}

func TestRestartRunsTheNewProgramWithTheNewListeners(t *testing.T) {
	t.Parallel()
	redis, dropped, added := testbed.Redis(t), testbed.UnixAddr(t), testbed.FreeAddr(t)
	l := startLineage(t, testbed.ProxyConfig{
		Routing: testbed.Routing(testbed.RedisPool("main", redis.Addr), testbed.MemcachedPool("pages", testbed.Memcached(t).Addr)),
		Listeners: []testbed.Listener{
			{Protocol: "redis", Pool: "main", Addr: "127.0.0.1:0"},
			{Protocol: "memcached", Pool: "pages", Addr: "127.0.0.1:0"},
			{Protocol: "redis", Pool: "main", Addr: dropped},
		},
	})
	// Start again through a link, which an upgrade can then point elsewhere.
	binary, link := l.Program, filepath.Join(t.TempDir(), "cacheproxy")
	l.editProcessFile("restart_grace: 10m", "restart_grace: 10ms")
	l.Program = link
	if err := os.Symlink(binary, link); err != nil {
		t.Fatal(err)
	}
	l.Restart()
	upgrade := fmt.Sprintf("#!/bin/sh\necho the new program\nexec '%s' \"$@\"\n", binary)
	if err := errors.Join(os.Remove(link), os.WriteFile(link, []byte(upgrade), 0o700)); err != nil {
		t.Fatal(err)
	}
	ports := regexp.MustCompile(`"listening".*"address":"(127[^"]+)"`).FindAllStringSubmatch(l.Log(), -1)[2:]
	idle := testbed.DialRedis(t, dropped)
	idle.Want("PONG", "PING")

	l.editProcessFile(dropped, added)
	l.restart()
	idle.ExpectClosed() // once the grace is over
	if err := l.Wait(testbed.Patience); err != nil || !strings.Contains(l.Log(), "the new program") {
		t.Fatalf("the old process ended with %v, or the new program did not run", err)
	}
	testbed.DialRedis(t, added).Want("OK", "SET", "k", "v")
	testbed.DialRedis(t, ports[0][1]).Want("v", "GET", "k")
	if err := (knock{ports[1][1], "get k\r\n", "END\r\n"}).try(); err != nil {
		t.Errorf("the memcached listener on any port: %v", err)
	}
	if _, err := os.Lstat(strings.TrimPrefix(dropped, "unix:")); err == nil {
		t.Error("the socket of the dropped listener is still there")
	}
}

func TestRestartWithoutEtcdWaitsOutAFailover(t *testing.T) {
	t.Parallel()
	a, b := testbed.Redis(t), testbed.Redis(t)
	l := startLineage(t, testbed.ProxyConfig{Routing: testbed.Routing(testbed.RedisPool("main", a.Addr, b.Addr).With("failover: {to: next}"))})
	a.Kill()
	l.AwaitMetric(1, "cacheproxy_server_state", "server=s0", "state=diverted")
	l.signal(syscall.SIGUSR2, "failover is under way")
	if l.serving() != l.Pid() {
		t.Error("a successor took over, knowing nothing of the diverted keys")
	}
}

func TestSystemdHearsWhoServesAndWhen(t *testing.T) {
	f := newFleetBed(t)
	_, path := routing.SplitAddress(testbed.UnixAddr(t))
	manager, err := net.ListenPacket("unixgram", path)
	f.must(err)
	defer manager.Close()
	next := func(wait time.Duration) string {
		message := make([]byte, 1024)
		_ = manager.SetReadDeadline(time.Now().Add(wait))
		n, _, _ := manager.ReadFrom(message)
		return string(message[:max(n, 0)])
	}
	expect := func(prefix string) {
		t.Helper()
		if got := next(testbed.Patience); !strings.HasPrefix(got, prefix) {
			t.Fatalf("systemd heard %q, want %q", got, prefix)
		}
	}

	l := startLineage(t, testbed.ProxyConfig{Etcd: f.etcd.Addr, EtcdExtra: neverExpires, Unready: true, Env: []string{"NOTIFY_SOCKET=" + path}})
	l.awaitLogged(1, "registered with the fleet")
	if got := next(20 * time.Millisecond); got != "" {
		t.Fatalf("systemd heard %q before there was a routing table", got)
	}
	f.etcd.PutRouting(f.routingTo("a"))
	expect(fmt.Sprintf("MAINPID=%d\nREADY=1\n", l.Pid()))
	f.must(knock{l.Addr("main"), "GET whereami\r\n", "$1\r\na\r\n"}.try())

	undo := l.editProcessFile("pool: \"main\"", "pool: absent")
	l.signal(syscall.SIGUSR2, "restart failed")
	expect(fmt.Sprintf("MAINPID=%d\nREADY=1\nSTATUS=serving; the last restart failed", l.Pid()))
	undo()

	l.restart()
	expect(fmt.Sprintf("MAINPID=%d\nREADY=1\n", l.serving()))
	f.must(l.Wait(testbed.Patience))
	if got := next(20 * time.Millisecond); got != "" {
		t.Fatalf("systemd heard %q from the process that was replaced", got)
	}
	l.signal(syscall.SIGTERM, `"stopped"`)
	expect("STOPPING=1")
}

// After a reload, systemd kills whatever is left when ExecStop returns.
func TestSystemdUnitStopsOnlyOnceTheProxyHasDrained(t *testing.T) {
	f := newFileBed(t)
	if runtime.GOOS != "linux" {
		t.Skip("systemd runs only on Linux")
	}
	unit, err := os.ReadFile("../deploy/systemd/cacheproxy.service")
	f.must(err)
	_, command, _ := strings.Cut(string(unit), "\nExecStop=-")
	command, _, _ = strings.Cut(strings.ReplaceAll(command, "$$", "$"), "\n")

	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Routing: f.routingTo("a"), Extra: "drain_timeout: 300ms"})
	slow := testbed.DialRedis(t, proxy.Addr("main"))
	slow.Send("PING\r\n*1\r\n") // half a request makes the drain last
	slow.Expect("+PONG\r\n")
	pasteIntoShell(t, fmt.Sprintf("MAINPID=%d %s", proxy.Pid(), command))
	if !strings.Contains(proxy.Log(), `"stopped"`) {
		t.Error("ExecStop returned before the proxy had stopped")
	}
}
