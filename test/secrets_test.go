package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func TestADocumentFromEtcdNamesOnlyWhatIsAllowed(t *testing.T) {
	t.Parallel()
	etcd, server, elsewhere := testbed.Etcd(t), testbed.Redis(t, "--requirepass", "s3cret"), tempDocument(t, "s3cret")
	document := func(settings ...string) string {
		return testbed.Routing(testbed.RedisPool("main", server.Addr).With(settings...))
	}
	first := etcd.PutRouting(document("auth: {password_env: LISTED}"))
	env := []string{"LISTED=s3cret", "UNRELATED=s3cret"}
	p := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, EtcdExtra: neverExpires + ", allow_env: [LISTED]", Env: env})
	dir, c := filepath.Dir(p.ProcessFile), testbed.DialRedis(t, p.Addr("main"))
	c.Want("OK", "SET", "k", "v")
	if err := os.Symlink(elsewhere, filepath.Join(dir, "link")); err != nil {
		t.Fatal(err)
	}

	sentinels := "pools: {main: {protocol: redis, sentinel: [%q], servers: [{name: m}], sentinel_access: {auth: {password_env: UNRELATED}}}}"
	for text, cause := range map[string]string{
		document("auth: {password_env: UNRELATED}"):              `"UNRELATED" is not listed`,
		document("auth: {password_file: " + elsewhere + "}"):     `" is outside`,
		document("auth: {password_file: cacheproxy.yaml}"):       "is the process file",
		document("auth: {password_file: link}"):                  "is a link",
		document("tls: {cert_file: cert.pem, key_file: ../key}"): `key_file "../key"`,
		fmt.Sprintf(sentinels, server.Addr):                      `password_env "UNRELATED"`,
	} {
		etcd.PutRouting(text)
		testbed.Eventually(t, "a rejection with "+cause, func() bool { return strings.Contains(p.Status().RoutingError, cause) })
	}
	if got := p.Status().RoutingRevision; got != first {
		t.Errorf("revision %d is in force, want %d", got, first)
	}
	runCLI(t, document("auth: {password_env: UNRELATED}"), "apply", "-", "--etcd", etcd.Addr, "--wait").want(1, "allow_env")
	runCLI(t, document("auth: {password_file: link}"), "check", "-", "--config", p.ProcessFile).want(1, "is a link")

	// The leader has let the variable through, and this proxy does not.
	strict := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, EtcdExtra: neverExpires, Env: env, Unready: true})
	testbed.Eventually(t, "the strict proxy to say why it is not ready", func() bool {
		_, cause := strict.Get("/readyz")
		return strings.Contains(cause, `"LISTED" is not listed`)
	})

	for _, proxy := range []*testbed.Proxy{p, strict} {
		if err := os.WriteFile(filepath.Join(filepath.Dir(proxy.ProcessFile), "redis"), []byte("s3cret\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	strict.AwaitRevision(etcd.PutRouting(document("auth: {password_file: redis}")))
	testbed.DialRedis(t, strict.Addr("main")).Want("v", "GET", "k")
	etcd.PutRouting(document("auth: {password_env: LISTED}"))
	testbed.Eventually(t, "the follower's veto", func() bool { return strings.Contains(p.Status().RoutingError, `"LISTED" is not listed`) })
}

func TestFailedLoginsAreSlowed(t *testing.T) {
	t.Parallel()
	addr := proxyWithUsers(t, testbed.RedisPool("main", testbed.Redis(t).Addr))
	user, began := logIn(t, addr, "default"), time.Now()
	var guessers []*testbed.RedisConn
	for range 4 {
		c := testbed.DialRedis(t, addr)
		c.Send(strings.Repeat(testbed.Command("AUTH", "wrong")+testbed.Command("HELLO", "2", "AUTH", "default", "wrong"), 2))
		guessers = append(guessers, c)
	}
	guessers[0].Send(testbed.Command("AUTH", accessPassword) + testbed.Command("PING"))
	user.Want("OK", "SET", "k", "v")

	large := testbed.Command("SET", "k", strings.Repeat("x", 1<<20))
	for _, login := range []string{testbed.Command("AUTH", accessPassword), testbed.Command("HELLO", "2", "AUTH", "default", accessPassword)} {
		c := testbed.DialRedis(t, addr)
		c.Send(login + large)
		if answer, set := c.Reply(), c.Reply(); answer.IsError() || set.IsError() {
			t.Errorf("the right password and a pipeline got %v and %v", answer, set)
		}
	}
	// Too much input behind a guess must not draw an earlier answer.
	greedy := testbed.DialRedis(t, addr)
	greedy.Send(strings.Repeat(testbed.Command("AUTH", "wrong"), 400))
	if reply := greedy.Reply(); !strings.HasPrefix(reply.Text, "WRONGPASS") {
		t.Errorf("a long pipeline of guesses got %v", reply)
	}
	for _, c := range guessers {
		for range 4 {
			if reply := c.Reply(); !strings.HasPrefix(reply.Text, "WRONGPASS") {
				t.Fatalf("a guess got %v", reply)
			}
		}
	}
	if took := time.Since(began); took < 900*time.Millisecond {
		t.Errorf("16 guesses took %v", took)
	}
	guessers[0].Expect("+OK\r\n+PONG\r\n")
}

func adminGet(t *testing.T, p *testbed.Proxy, login, path string) (code int, body string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+login+p.Admin+path, nil)
	if err != nil {
		t.Fatal(err)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

// exposeAdmin starts a proxy again with its admin port on every address.
func exposeAdmin(t *testing.T, p *testbed.Proxy) {
	_, port, _ := net.SplitHostPort(p.Admin)
	p.Signal(syscall.SIGTERM)
	text, err := os.ReadFile(p.ProcessFile)
	if err == nil {
		err = os.WriteFile(p.ProcessFile, []byte(strings.Replace(string(text), p.Admin, "0.0.0.0:"+port, 1)), 0o600)
	}
	if err != nil || p.Wait(testbed.Patience) != nil {
		t.Fatal("cannot stop the proxy or edit its file: ", err)
	}
	p.Restart()
}

func TestAnExposedAdminPortShowsKeysOnlyToTheTrusted(t *testing.T) {
	t.Parallel()
	const key, login = "user:ada", "admin_login: {password_env: PW}"
	pool := testbed.RedisPool("main", testbed.Redis(t).Addr).With(`hot_keys: {pinned: ["` + key + `"]}`)
	for name, c := range map[string]struct {
		setting  string
		profiles map[string]int // by login; those who get them see keys
	}{
		"default": {"", map[string]int{"": http.StatusForbidden, "admin:pw@": http.StatusForbidden}},
		"choice":  {"hide_keys: false", map[string]int{"": http.StatusOK}},
		"login": {login, map[string]int{
			"": http.StatusUnauthorized, "admin:pw@": http.StatusOK, "admin:wrong@": http.StatusUnauthorized, "other:pw@": http.StatusUnauthorized,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p := testbed.StartProxy(t, testbed.ProxyConfig{Routing: testbed.Routing(pool), Extra: "pprof: true\n" + c.setting, Env: []string{"PW=pw"}})
			exposeAdmin(t, p)
			p.WriteRouting(testbed.Routing(pool.With(`"` + key + `": 1`)))
			testbed.Eventually(t, "the rejection and the pinned key", func() bool {
				_, keys := p.Get("/v1/hotkeys")
				return p.Status().RoutingError != "" && strings.Contains(keys, `"pinned": true`)
			})
			for login, want := range c.profiles {
				for _, path := range []string{"/debug/pprof/heap", "/login"} {
					if code, _ := adminGet(t, p, login, path); code != want {
						t.Errorf("%q gets %d for %s, want %d", login, code, path, want)
					}
				}
				for _, path := range []string{"/v1/hotkeys", "/v1/status", "/snapshot"} {
					if _, body := adminGet(t, p, login, path); strings.Contains(body, key) != (want == http.StatusOK) {
						t.Errorf("%q gets for %s: %s", login, path, body)
					}
				}
			}
			for _, path := range []string{"/", "/metrics", "/healthz", "/readyz"} {
				if code, body := p.Get(path); code != http.StatusOK || strings.Contains(body, key) {
					t.Errorf("%s gives %d: %s", path, code, body)
				}
			}
		})
	}
}

func TestPlanLogsInToServersWithTheProcessFilesSecrets(t *testing.T) {
	t.Parallel()
	etcd, server := testbed.Etcd(t), testbed.Redis(t, "--user", "app", "on", ">sesame", "~*", "&*", "+@all", "--databases", "2")
	password := tempDocument(t, "sesame")
	pool := testbed.RedisPool("main", server.Addr).With(fmt.Sprintf("auth: {username: app, password_file: %q}", password))
	revision := etcd.PutRouting(testbed.Routing(pool))
	proxy := testbed.StartProxy(t, testbed.ProxyConfig{Etcd: etcd.Addr, EtcdExtra: fmt.Sprintf("allow_files: [%q]", password)})
	proxy.AwaitRevision(revision)
	// Only the server can say that it has too few.
	runCLI(t, "", "plan", tempDocument(t, testbed.Routing(pool.With("databases: 4"))), "--config", proxy.ProcessFile).want(1, "has no database 3")
}
