// Package config reads the process file: the settings that differ from host to
// host. What the fleet shares is in package routing.
package config

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Config is a validated process file, with defaults applied and paths resolved.
// Exactly one of Etcd and RoutingFile is set.
type Config struct {
	Admin        string        `yaml:"admin" default:"127.0.0.1:9150"`
	AdminLogin   *AdminLogin   `yaml:"admin_login" notnull:"true"`
	Threads      int           `yaml:"threads" min:"1" max:"1024"` // event loops
	IOURing      bool          `yaml:"io_uring" default:"true"`
	Etcd         *Etcd         `yaml:"etcd"`
	RoutingFile  string        `yaml:"routing_file"`
	Listeners    []Listener    `yaml:"listeners" required:"true"`
	Limits       Limits        `yaml:"limits"`
	Zone         string        `yaml:"zone"` // for replica reads
	LogLevel     string        `yaml:"log_level" default:"info" oneof:"debug info warn error"`
	DrainTimeout time.Duration `yaml:"drain_timeout" default:"10s" min:"0s"`
	SlowLog      time.Duration `yaml:"slow_log" min:"0s"` // zero is off
	HideKeys     *bool         `yaml:"hide_keys"`         // if nil, the admin address and login decide
	Pprof        bool          `yaml:"pprof"`
	RestartGrace time.Duration `yaml:"restart_grace" default:"5s" min:"0s"`
	PIDFile      string        `yaml:"pid_file"`

	path        string // empty unless loaded from a file
	routingDir  string // where the routing document's relative paths start
	listenersAt yamlfile.Position
}

// Etcd says where the fleet keeps its routing document.
type Etcd struct {
	Endpoints    []string               `yaml:"endpoints" required:"true"`
	Prefix       string                 `yaml:"prefix" default:"/cacheproxy"` // has no trailing slash
	Username     string                 `yaml:"username"`
	PasswordFile string                 `yaml:"password_file"`
	TLS          *credentials.ClientTLS `yaml:"tls" notnull:"true"`
	OnDetach     OnDetach               `yaml:"on_detach" default:"serve" oneof:"serve refuse"`
	LeaseTTL     time.Duration          `yaml:"lease_ttl" default:"5s" min:"2s" max:"1h"`

	// What the routing document may name.
	AllowFiles []string `yaml:"allow_files" notnull:"true"`
	AllowEnv   []string `yaml:"allow_env"`
}

// OnDetach is what a proxy does with requests while it is cut off from etcd.
type OnDetach string

// The values of OnDetach.
const (
	DetachServe  OnDetach = "serve"
	DetachRefuse OnDetach = "refuse"
)

// Listener is a socket that clients connect to.
type Listener struct {
	Protocol protocol.Name          `yaml:"protocol" required:"true" oneof:"redis memcached"`
	Address  string                 `yaml:"address" required:"true"` // host:port or unix:/path
	Pool     string                 `yaml:"pool" required:"true"`
	Allow    []Permission           `yaml:"allow" oneof:"flush keys split_transactions"`
	TLS      *credentials.ServerTLS `yaml:"tls" notnull:"true"`
	Users    []User                 `yaml:"users" notnull:"true"` // if any, clients must log in

	SocketMode string `yaml:"socket_mode"` // octal; see Mode

	ClusterMode bool   `yaml:"cluster_mode"`
	Advertise   string `yaml:"advertise"` // host or host:port; complete once the listener is open
}

// Mode returns the permissions of a unix socket, or 0 to leave them to the umask.
func (l *Listener) Mode() fs.FileMode {
	mode, err := strconv.ParseUint(strings.TrimPrefix(l.SocketMode, "0o"), 8, 9)
	if err != nil {
		return 0
	}
	return fs.FileMode(mode)
}

// A Permission lets a listener's clients do something that is off by default.
type Permission string

// The values of Permission.
const (
	AllowFlush             Permission = "flush"
	AllowKeys              Permission = "keys"
	AllowSplitTransactions Permission = "split_transactions"
)

// Allows reports whether the listener has a permission.
func (l *Listener) Allows(permission Permission) bool { return slices.Contains(l.Allow, permission) }

// Limits bound what clients can make the process hold. Sizes are in bytes.
type Limits struct {
	MaxClients     int           `yaml:"max_clients" default:"50000" min:"1"`
	MaxValueSize   int           `yaml:"max_value_size" unit:"bytes" default:"64MiB" min:"1" max:"1GiB"`
	MaxItemSize    int           `yaml:"max_item_size" unit:"bytes" default:"1MiB" min:"1" max:"1GiB"` // memcached values
	MaxRequestSize int           `yaml:"max_request_size" unit:"bytes" default:"128MiB" min:"1KiB" max:"1TiB"`
	MaxArguments   int           `yaml:"max_arguments" default:"1048576" min:"1" max:"2147483647"`
	ClientBuffer   int           `yaml:"client_buffer" unit:"bytes" default:"64MiB" min:"1KiB" max:"1TiB"`
	ProcessBuffer  int           `yaml:"process_buffer" unit:"bytes" default:"1GiB" min:"1KiB" max:"1TiB"`
	StallTimeout   time.Duration `yaml:"stall_timeout" default:"10s" min:"1ms"`
}

// Load reads the process file at path.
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
	config.path = filepath.Join(dir, filepath.Base(path))
	return config, nil
}

// Parse reads a process file whose relative paths start from dir.
func Parse(data []byte, dir string) (*Config, error) {
	config := &Config{Threads: runtime.GOMAXPROCS(0)}
	root, err := yamlfile.Decode(data, config)
	if err != nil {
		return nil, err
	}
	if err := config.resolve(root, dir); err != nil {
		return nil, err
	}
	return config, nil
}

// Schema describes the process file to editors.
func Schema() *yamlfile.Schema { return yamlfile.SchemaOf[Config]("cacheproxy process file") }
