package twemproxy

import (
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const admin = "127.0.0.1:9150"

func sample(t testing.TB) []byte {
	t.Helper()
	source, err := os.ReadFile("testdata/nutcracker.yml")
	if err != nil {
		t.Fatal(err)
	}
	return source
}

func mustConvert(t *testing.T, source []byte) *importer.Conversion {
	t.Helper()
	c, err := Convert(source, admin)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func content(c *importer.Conversion, name string) []byte {
	return c.Files[slices.IndexFunc(c.Files, func(f importer.File) bool { return f.Name == name })].Content
}

func TestConvertsEverySetting(t *testing.T) {
	c := mustConvert(t, sample(t))
	for name, want := range map[string]string{
		"password-1-sessions": "open: sesame\n",
		importer.ProcessFile: `admin: 127.0.0.1:9150
routing_file: routing.yaml
listeners:
  - protocol: redis
    address: 0.0.0.0:22122
    pool: carts
  - protocol: memcached
    address: unix:/run/pages.sock
    socket_mode: "0660"
    pool: pages
  - protocol: redis
    address: 127.0.0.1:22121
    pool: sessions
    users:
      - password_file: password-1-sessions
`,
		importer.RoutingFile: routingHeader + `pools:
  carts:
    protocol: redis
    placement: ketama
    hash: fnv1a_64
    timeout: 1.5s
    database: 3
    hot_keys: {mode: detect}
    servers:
      - address: '[::1]:7002'
        weight: 1
      - name: localhost:07003
        address: localhost:7003
        weight: 1
  pages:
    protocol: memcached
    placement: ketama
    hash: fnv1a_64
    timeout: 10s
    hot_keys: {mode: detect}
    servers:
      - address: 127.0.0.1:11211
        weight: 1
  sessions:
    protocol: redis
    placement: modula
    hash: murmur
    hash_tag: '{}'
    timeout: 400ms
    auth: {password_file: password-1-sessions}
    hot_keys: {mode: detect}
    failover: {to: next}
    servers:
      - name: one
        address: 127.0.0.1:7001
        weight: 2
      - address: unix:/run/redis.sock
        weight: 1
`} {
		if got := string(content(c, name)); got != want {
			t.Errorf("%s is\n%s\nwant\n%s", name, got, want)
		}
	}
}

func TestNoSettingIsDroppedInSilence(t *testing.T) {
	notes := strings.Join(mustConvert(t, sample(t)).Notes, "\n")
	carried := []string{"listen", "servers", "hash", "hash_tag", "distribution", "redis", "redis_db"}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[sourcePool]()) {
		if key := field.Tag.Get("yaml"); strings.Contains(notes, "."+key+": ") == slices.Contains(carried, key) {
			t.Errorf("%s must either carry over or have a line in:\n%s", key, notes)
		}
	}
	if !strings.HasPrefix(notes, "line 5: sessions.redis_auth: ") || strings.Contains(notes, "sesame") {
		t.Errorf("the notes must be in the file's order, with no password:\n%s", notes)
	}
}

func TestFaultsHaveALineAndACause(t *testing.T) {
	for _, test := range [][3]string{
		{"hash:", "hahs:", `line 6: sessions: unknown key "hahs"; the nearest valid key is "hash"`},
		{`"{}"`, "{}", "line 7: sessions.hash_tag: expected a single value"},
		{`"{}"`, "'{'", "line 7: sessions.hash_tag: must be two ASCII characters"},
		{"7001:2", "7001", `line 14: sessions.servers[0]: "127.0.0.1:7001 one" is not host:port:weight`},
		{"7001:2", "7001:0", "line 14: sessions.servers[0]: "},
		{"7001:2", "70001:2", "line 14: sessions.servers[0]: expected host:port"},
		{"/run/redis.sock:1", "/run/redis.sock:1 one", `line 15: sessions.servers[1]: duplicate server name "one"`},
		{"/run/redis.sock:1", "127.0.0.1:7001:1 two", `line 15: sessions.servers[1]: "127.0.0.1:7001" is listed twice`},
		{":22122", "127.0.0.1:22121", "line 3: sessions.listen: another pool listens on"},
		{":22122", admin, "line 18: carts.listen: is the admin address"},
		{"0660", "0880", `line 27: pages.listen: "0880" is not octal`},
		{"backlog", "redis_auth", "line 28: pages.redis_auth: needs redis: true"},
		{"pages:", "next:", "line 26: next: rename this pool"},
	} {
		source := strings.Replace(string(sample(t)), test[0], test[1], 1)
		if _, err := Convert([]byte(source), admin); err == nil || !strings.HasPrefix(err.Error(), test[2]) {
			t.Errorf("with %s: got %v, want %s", test[1], err, test[2])
		}
	}
}

func TestWriteGuardsSecretsAndOtherFiles(t *testing.T) {
	c, dir := mustConvert(t, sample(t)), t.TempDir()
	mine := filepath.Join(dir, importer.ProcessFile)
	if err := os.WriteFile(mine, []byte("mine"), 0o600); err != nil {
		t.Fatal(err)
	}
	_, err := c.Write(dir, false)
	entries, _ := os.ReadDir(dir)
	if kept, _ := os.ReadFile(mine); err == nil || len(entries) != 1 || string(kept) != "mine" {
		t.Fatalf("got %v, the files %v and %q", err, entries, kept)
	}
	paths, err := c.Write(dir, true)
	if err != nil {
		t.Fatal(err)
	}
	if secret, err := os.Stat(paths[0]); err != nil || secret.Mode() != 0o600 {
		t.Errorf("%s: got %v, %v", paths[0], secret, err)
	}
	if _, err := config.Load(mine); err != nil {
		t.Error(err)
	}
}

func FuzzConvert(f *testing.F) {
	f.Add(sample(f))
	f.Add([]byte("../a: {listen: /a, redis: true, redis_auth: b, distribution: random, servers: ['/b:1 c', 'h:011211:1']}"))
	f.Fuzz(func(t *testing.T, source []byte) {
		c, err := Convert(source, admin)
		if fault := new(yamlfile.Error); err != nil {
			if !errors.As(err, &fault) || fault.Line < 1 {
				t.Fatalf("no line in: %v", err)
			}
			return
		}
		for _, file := range c.Files {
			if !filepath.IsLocal(file.Name) || filepath.Base(file.Name) != file.Name {
				t.Fatalf("%q is not in the directory", file.Name)
			}
		}
		process, err := config.Parse(content(c, importer.ProcessFile), "/")
		if err != nil {
			t.Fatal(err)
		}
		table, err := routing.Parse(content(c, importer.RoutingFile))
		if err != nil {
			t.Fatal(err)
		}
		for _, listener := range process.Listeners {
			if pool := table.Pool(listener.Pool); pool == nil || pool.Protocol != listener.Protocol || pool.HotKeys.Mode != routing.HotKeysDetect {
				t.Fatalf("%+v leads to %+v", listener, pool)
			}
		}
	})
}
