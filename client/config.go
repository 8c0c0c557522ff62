package client

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Config says how a program joins a fleet. Only Etcd.Endpoints and Pools are required.
// Servers, hashing and features are in the fleet's routing document.
type Config struct {
	Etcd Etcd
	// Pools are those that the program dials. While it is a member, the fleet rejects
	// a routing document that lacks one.
	Pools []Pool
	// Secrets says which passwords and certificates the routing document may name.
	Secrets Secrets
	// Zone is where the program runs, for reads from the nearest replica.
	Zone string

	// Logger is called on the path of requests, so it must not block. Nil logs nothing.
	Logger *slog.Logger
	// Registerer, unless nil, has the member's metrics until Close. Members that share
	// one need labels that tell them apart: see [prometheus.WrapRegistererWith].
	Registerer prometheus.Registerer

	// StandForLeader has the member stand for leader as a proxy does. Otherwise it
	// leads only while no proxy can.
	StandForLeader bool
	// Loops is how many goroutines route requests, each with its own connection to
	// each server. The default is 1.
	Loops int
	// MaxItemSize bounds the bytes of a memcached value. The default is 1 MiB.
	MaxItemSize int
	// MaxBuffered bounds the bytes held for requests and replies on their way. The
	// default is 1 GiB.
	MaxBuffered int
}

// Etcd says where the fleet meets.
type Etcd struct {
	// Endpoints are each host:port.
	Endpoints []string
	// Prefix is the fleet's part of the key space. The default is /cacheproxy.
	Prefix string
	// Username and PasswordFile are both set, or neither. The file may change at any time.
	Username, PasswordFile string
	// TLS is nil for plain connections.
	TLS *TLS
	// LeaseTTL is how long the fleet waits for a member that has died. The default is 5 s.
	LeaseTTL time.Duration
	// RefuseWhenDetached has requests fail once the lease has run out. Otherwise the
	// member serves on for as long as the cache servers confirm its plan.
	RefuseWhenDetached bool
}

// TLS names PEM files, which may change at any time.
type TLS struct {
	// CAFile is empty for the system's authorities.
	CAFile string
	// CertFile and KeyFile are both set, or neither.
	CertFile, KeyFile string
	// ServerName is empty for the host of each endpoint.
	ServerName string
}

// A Protocol is what a pool speaks.
type Protocol string

// The protocols.
const (
	Redis     Protocol = "redis"
	Memcached Protocol = "memcached"
)

// A Pool is one of the routing document's.
type Pool struct {
	Name     string
	Protocol Protocol

	// AllowFlush permits FLUSHALL, flush_all and their like.
	AllowFlush bool
	// AllowKeys permits KEYS.
	AllowKeys bool
	// AllowSplitTransactions permits a transaction over several servers, which is not atomic.
	AllowSplitTransactions bool
}

// Secrets lists what the routing document may have the member read and send to
// servers. The zero value allows nothing.
type Secrets struct {
	// Dir is where relative paths start, in the document and in the Config. The
	// default is the working directory.
	Dir string
	// Files may be directories. The default is Dir, if that is set.
	Files []string
	// Env has the names of environment variables.
	Env []string
}

const (
	maxLoops    = 1024
	maxItemSize = 1 << 30
	minBuffered = 1 << 10
)

// resolve returns the settings of a proxy that has a listener for each pool. They share no memory with c.
func (c *Config) resolve() (*config.Config, error) {
	switch {
	case len(c.Pools) == 0:
		return nil, errors.New("there must be at least one of Config.Pools")
	case c.Loops < 0 || c.Loops > maxLoops:
		return nil, fmt.Errorf("Config.Loops must be from 1 to %d, not %d", maxLoops, c.Loops)
	case c.MaxItemSize < 0 || c.MaxItemSize > maxItemSize:
		return nil, fmt.Errorf("Config.MaxItemSize must be from 1 byte to 1 GiB, not %d", c.MaxItemSize)
	case c.MaxBuffered != 0 && c.MaxBuffered < minBuffered:
		return nil, fmt.Errorf("Config.MaxBuffered must be at least 1 KiB, not %d", c.MaxBuffered)
	}
	settings, err := config.Embedded(c.Etcd.section(c.Secrets), c.Secrets.Dir)
	if err != nil {
		return nil, err
	}
	settings.Zone, settings.Threads = c.Zone, cmp.Or(c.Loops, settings.Threads)
	settings.Limits.MaxItemSize = cmp.Or(c.MaxItemSize, settings.Limits.MaxItemSize)
	settings.Limits.ProcessBuffer = cmp.Or(c.MaxBuffered, settings.Limits.ProcessBuffer)
	for i, pool := range c.Pools {
		switch {
		case pool.Name == "":
			return nil, fmt.Errorf("Config.Pools[%d] has no name", i)
		case pool.Protocol != Redis && pool.Protocol != Memcached:
			return nil, fmt.Errorf("the protocol of pool %q must be %s or %s, not %q", pool.Name, Redis, Memcached, pool.Protocol)
		case slices.ContainsFunc(c.Pools[:i], func(other Pool) bool { return other.Name == pool.Name }):
			return nil, fmt.Errorf("pool %q is in Config.Pools twice", pool.Name)
		}
		settings.Listeners = append(settings.Listeners, pool.listener())
	}
	return settings, nil
}

func (e Etcd) section(secrets Secrets) config.Etcd {
	section := config.Etcd{
		Endpoints: slices.Clone(e.Endpoints), Prefix: e.Prefix, Username: e.Username, PasswordFile: e.PasswordFile, LeaseTTL: e.LeaseTTL,
		AllowFiles: slices.Clone(secrets.Files), AllowEnv: slices.Clone(secrets.Env),
	}
	if e.TLS != nil {
		section.TLS = new(credentials.ClientTLS(*e.TLS))
	}
	if e.RefuseWhenDetached {
		section.OnDetach = config.DetachRefuse
	}
	return section
}

func (p Pool) listener() config.Listener {
	listener := config.Listener{Protocol: protocol.Name(p.Protocol), Address: "cacheproxy/" + p.Name, Pool: p.Name}
	for permission, allowed := range map[config.Permission]bool{
		config.AllowFlush: p.AllowFlush, config.AllowKeys: p.AllowKeys, config.AllowSplitTransactions: p.AllowSplitTransactions,
	} {
		if allowed {
			listener.Allow = append(listener.Allow, permission)
		}
	}
	return listener
}
