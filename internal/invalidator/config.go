package invalidator

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Config is a validated invalidator file.
type Config struct {
	Name     string               `yaml:"name" default:"cacheproxy"`
	Admin    string               `yaml:"admin" default:"127.0.0.1:9151"`
	LogLevel string               `yaml:"log_level" default:"info" oneof:"debug info warn error"`
	Source   sourceSpec           `yaml:"source" required:"true"`
	Target   targetSpec           `yaml:"target" required:"true"`
	Tables   map[string]tableSpec `yaml:"tables"`

	dir    string // where relative paths start
	tables []*change.Table
}

type sourceSpec struct {
	Postgres *postgresSpec `yaml:"postgres" notnull:"true"`
	MySQL    *mysqlSpec    `yaml:"mysql" notnull:"true"`
}

type postgresSpec struct {
	Locator
	Replicas []Locator `yaml:"replicas"`
}

type mysqlSpec struct {
	Locator
	TLS *credentials.ClientTLS `yaml:"tls" notnull:"true"`
}

// A Locator says where a database's URL is. That holds a password, so it is not in the file.
type Locator struct {
	URLEnv  string `yaml:"url_env"`
	URLFile string `yaml:"url_file"`
}

type targetSpec struct {
	Protocol protocol.Name        `yaml:"protocol" required:"true" oneof:"redis memcached"`
	Address  string               `yaml:"address" required:"true"`
	Database int                  `yaml:"database" min:"0" max:"2147483647"`
	Auth     *routing.Auth        `yaml:"auth" notnull:"true"`
	TLS      *credentials.PoolTLS `yaml:"tls" notnull:"true"`
	Timeout  time.Duration        `yaml:"timeout" default:"10s" min:"1ms"`
}

type tableSpec struct {
	Keys           []string `yaml:"keys" required:"true"`
	Namespace      string   `yaml:"namespace"`
	IgnoreCascades bool     `yaml:"ignore_cascades"`
}

// Schema describes the file to editors.
func Schema() *yamlfile.Schema { return yamlfile.SchemaOf[Config]("cacheproxy invalidator file") }

// Load reads the file at path.
func Load(path string) (*Config, error) {
	data, err := yamlfile.ReadFile(path)
	if err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(filepath.Dir(path))
	if err != nil {
		return nil, err
	}
	config, err := Parse(data, dir)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// Parse reads a file whose relative paths start from dir.
func Parse(data []byte, dir string) (*Config, error) {
	c := &Config{dir: dir}
	root, err := yamlfile.Decode(data, c)
	if err != nil {
		return nil, err
	}
	if !regexp.MustCompile(`^[a-z][a-z0-9_]{0,62}$`).MatchString(c.Name) {
		return nil, root.Key("name").Errorf("must be a lower-case letter and then up to 62 of those, digits or underscores")
	}
	if _, _, err := routing.ParseHostPort(c.Admin); err != nil {
		return nil, root.Key("admin").Errorf("%v", err)
	}
	if err := c.Source.check(root.Key("source")); err != nil {
		return nil, err
	}
	if err := c.Target.check(root.Key("target")); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(c.Tables)) {
		if err := c.addTable(name, root.Key("tables").Key(name)); err != nil {
			return nil, err
		}
	}
	return c, nil
}

func (s sourceSpec) check(at yamlfile.Position) error {
	switch {
	case (s.Postgres == nil) == (s.MySQL == nil):
		return at.Errorf("set either postgres or mysql")
	case s.MySQL != nil && s.MySQL.TLS != nil:
		if err := s.MySQL.TLS.Check(at.Key("mysql").Key("tls")); err != nil {
			return err
		}
		fallthrough
	case s.MySQL != nil:
		return s.MySQL.check(at.Key("mysql"))
	}
	for i, replica := range s.Postgres.Replicas {
		if err := replica.check(at.Key("postgres").Key("replicas").Index(i)); err != nil {
			return err
		}
	}
	return s.Postgres.check(at.Key("postgres"))
}

func (l Locator) check(at yamlfile.Position) error {
	switch {
	case (l.URLEnv == "") == (l.URLFile == ""):
		return at.Errorf("set either url_env or url_file")
	case l.URLEnv != "":
		return credentials.CheckVariable(l.URLEnv, at.Key("url_env"))
	case strings.Contains(l.URLFile, "://"):
		return at.Key("url_file").Errorf("must be the path of a file that holds the URL")
	}
	return nil
}

// reader is called for each connection, so a password that changes in a file is picked up.
func (l Locator) reader(dir string) func() (string, error) {
	return func() (string, error) {
		text, origin := os.Getenv(l.URLEnv), "the environment variable "+l.URLEnv
		if l.URLFile != "" {
			data, err := yamlfile.ReadFile(credentials.Anchor(dir, l.URLFile))
			if err != nil {
				return "", change.Problems{"url_file: " + err.Error()}
			}
			text, origin = string(data), l.URLFile
		}
		if text = strings.TrimSpace(text); text == "" {
			return "", change.Problems{origin + " is empty; put the database's URL there"}
		}
		return text, nil
	}
}

func (t targetSpec) check(at yamlfile.Position) error {
	if err := routing.CheckDialAddress(t.Address); err != nil {
		return at.Key("address").Errorf("%v", err)
	}
	if t.Protocol != protocol.Redis && t.Database != 0 {
		return at.Key("database").Errorf("memcached has no databases")
	}
	if t.Auth != nil {
		if t.Protocol != protocol.Redis && (t.Auth.Username == "" || strings.ContainsAny(t.Auth.Username, " \r\n")) {
			return at.Key("auth").Errorf("a memcached login needs a username, with no spaces")
		}
		if err := t.Auth.Check(at.Key("auth")); err != nil {
			return err
		}
	}
	if t.TLS == nil {
		return nil
	}
	if t.TLS.ServerName == "" && strings.HasPrefix(t.Address, "unix:") {
		return at.Key("tls").Errorf("a unix: address has no host to check a certificate against; set server_name")
	}
	return t.TLS.Check(at.Key("tls"))
}

func (c *Config) addTable(name string, at yamlfile.Position) error {
	spec := c.Tables[name]
	table := &change.Table{Namespace: spec.Namespace, IgnoreCascades: spec.IgnoreCascades}
	table.Schema, table.Name, _ = strings.Cut(name, ".")
	switch {
	case table.Schema == "" || table.Name == "":
		return at.Errorf("name the table with its schema or database, as in public.products")
	case len(spec.Keys) == 0:
		return at.Key("keys").Errorf("there must be at least one")
	case spec.IgnoreCascades && c.Source.MySQL == nil:
		return at.Key("ignore_cascades").Errorf("is only for mysql; Postgres logs what a foreign key changes")
	case strings.Contains(spec.Namespace, "${"), strings.Contains(spec.Namespace, "*"):
		return at.Key("namespace").Errorf("must be one namespace that holds all of the table's keys, such as products:, with no column or star")
	}
	for i, text := range spec.Keys {
		if err := table.AddTemplate(text); err != nil {
			return at.Key("keys").Index(i).Errorf("%v", err)
		}
		prefix := table.Templates[i].Prefix()
		_, constant := table.Templates[i].Constant()
		switch {
		case strings.HasPrefix(prefix, protocol.ReservedPrefix):
			return at.Key("keys").Index(i).Errorf("keys that start with %s are the proxy's own", protocol.ReservedPrefix)
		case !constant && !strings.HasPrefix(prefix, spec.Namespace):
			return at.Key("keys").Index(i).Errorf("is outside the namespace %q, so a TRUNCATE would leave its keys", spec.Namespace)
		}
	}
	c.tables = append(c.tables, table)
	return nil
}
