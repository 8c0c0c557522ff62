package twemproxy

import (
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const (
	// endlessTimeout stands in for twemproxy's default of waiting for ever.
	endlessTimeout = 10 * time.Second
	longestTimeout = 24 * time.Hour

	routingHeader = "# Converted from twemproxy. Keys are placed by hash, hash_tag and the servers' names and weights.\n" +
		"# While any twemproxy writes to these servers, change none of those, and do not set hot_keys.mode to copy.\n"
)

type converter struct {
	importer.Conversion
	remarks []*yamlfile.Error // the Notes that have a line, as yet unsorted
}

// Convert reads a nutcracker.yml. admin is the address for the proxy's HTTP port.
func Convert(source []byte, admin string) (*importer.Conversion, error) {
	var pools map[string]sourcePool
	root, err := yamlfile.Decode(source, &pools)
	if err != nil {
		return nil, err
	}
	if len(pools) == 0 {
		return nil, root.Errorf("there are no pools")
	}
	c := &converter{}
	process, document := importer.Process{Admin: admin, RoutingFile: importer.RoutingFile}, routingDocument{Pools: map[string]pool{}}
	for _, name := range slices.Sorted(maps.Keys(pools)) {
		at := root.Key(name)
		p, err := c.convertPool(name, pools[name], at)
		if err != nil {
			return nil, err
		}
		l, err := convertListener(name, pools[name], p, at)
		if err != nil {
			return nil, err
		}
		if l.Address == admin {
			return nil, at.Key("listen").Errorf("is the admin address too; pass another with --admin")
		}
		if slices.ContainsFunc(process.Listeners, func(other importer.Listener) bool { return other.Address == l.Address }) {
			return nil, at.Key("listen").Errorf("another pool listens on %.80q", l.Address)
		}
		document.Pools[name], process.Listeners = p, append(process.Listeners, l)
	}
	// A pool that is called so would be taken for the stand-in.
	if _, taken := pools["next"]; taken && slices.ContainsFunc(slices.Collect(maps.Values(document.Pools)), pool.failsOver) {
		return nil, root.Key("next").Errorf("rename this pool: with auto_eject_hosts, the name stands for a pool's next server")
	}
	c.Notes = importer.Lines(c.remarks)
	c.Notes = append(c.Notes, "hot-key copying is off (hot_keys.mode: detect), since writes through twemproxy would leave copies stale")
	if slices.ContainsFunc(process.Listeners, func(l importer.Listener) bool { return l.Protocol == protocol.Memcached }) {
		c.Notes = append(c.Notes, importer.ItemSizeNote)
	}
	files, err := document.Files(routingHeader, process)
	c.Files = append(c.Files, files...)
	return &c.Conversion, err
}

func (p pool) failsOver() bool { return p.Failover.To != "" }

func (c *converter) note(at yamlfile.Position, format string, args ...any) {
	c.remarks = append(c.remarks, at.Remark(format, args...))
}

func (c *converter) convertPool(name string, from sourcePool, at yamlfile.Position) (pool, error) {
	p := pool{
		Protocol: protocol.Memcached, Placement: from.Distribution, Hash: from.Hash, HashTag: from.HashTag,
		Timeout: c.convertTimeout(from, at.Key("timeout")).String(), HotKeys: hotKeys{Mode: string(routing.HotKeysDetect)},
	}
	if from.Redis {
		p.Protocol = protocol.Redis
	}
	if from.Distribution == "random" {
		p.Placement = string(placement.Ketama)
		c.note(at.Key("distribution"), "random has no equivalent; ketama sends each key to one server, which finds it only if they all hold it")
	}
	for i, text := range from.Servers {
		s, err := parseServer(text)
		if err != nil {
			return p, at.Key("servers").Index(i).Errorf("%v", err)
		}
		if slices.ContainsFunc(p.Servers, func(other server) bool { return other.Address == s.Address }) {
			return p, at.Key("servers").Index(i).Errorf("%.80q is listed twice, and a pool here has one name for each server; "+
				"give each name a server of its own first", s.Address)
		}
		p.Servers = append(p.Servers, s)
	}
	p.Database = c.convertDatabase(from, p.Servers, at.Key("redis_db"))
	if err := checkPool(name, p, at); err != nil {
		return p, err
	}
	switch eject := at.Key("auto_eject_hosts"); {
	case from.AutoEject && len(p.Servers) == 1:
		c.note(eject, "no equivalent for one server; its requests fail at once while it is down")
	case from.AutoEject:
		p.Failover.To = "next"
		c.note(eject, "no exact equivalent; with failover to next, a failed server's keys live on the others for at most 10s, "+
			"and it is cleaned of them before it returns. Proxies that share servers need etcd for that")
	}
	for _, setting := range dropped {
		if key := at.Key(setting.key); key.Present() {
			c.note(key, "no equivalent; %s", setting.instead)
		}
	}
	var err error
	p.Auth, err = c.convertAuth(name, from, at.Key("redis_auth"))
	return p, err
}

// convertDatabase returns the database that holds the keys, which is not always
// the one asked for: twemproxy sends SELECT before AUTH and ignores the refusal,
// and sends none on a connection that opens at once, as a unix socket does.
func (c *converter) convertDatabase(from sourcePool, servers []server, at yamlfile.Position) int {
	var sockets []string
	for _, s := range servers {
		if network, path := routing.SplitAddress(s.Address); network == "unix" {
			sockets = append(sockets, path)
		}
	}
	switch {
	case from.RedisDB == 0:
	case !from.Redis:
		c.note(at, "dropped; the pool speaks memcached, so twemproxy ignores it too")
	case from.RedisAuth != "":
		c.note(at, "dropped; with redis_auth, Redis refuses twemproxy's SELECT, so the keys are in database 0")
	case len(sockets) == len(servers):
		c.note(at, "dropped; twemproxy sends no SELECT over a unix socket, so the keys are in database 0")
	case len(sockets) > 0:
		c.Steps = append(c.Steps, at.Remark("twemproxy sends no SELECT over a unix socket, so the keys on %s are in database 0; "+
			"once it has stopped, run SWAPDB 0 %d there, or they start cold", strings.Join(sockets, ", "), from.RedisDB).Error())
		fallthrough
	default:
		return from.RedisDB
	}
	return 0
}

func (c *converter) convertTimeout(from sourcePool, at yamlfile.Position) time.Duration {
	switch timeout := time.Duration(from.Timeout) * time.Millisecond; {
	case timeout == 0:
		c.note(at, "waiting for ever, twemproxy's default, has no equivalent; set to %v", endlessTimeout)
		return endlessTimeout
	case timeout > longestTimeout:
		c.note(at, "shortened to the longest there is, %v", longestTimeout)
		return longestTimeout
	default:
		return timeout
	}
}

func (c *converter) convertAuth(name string, from sourcePool, at yamlfile.Position) (importer.Login, error) {
	switch password := from.RedisAuth; {
	case password == "":
		return importer.Login{}, nil
	case !from.Redis:
		return importer.Login{}, at.Errorf("needs redis: true")
	case len(password) > credentials.MaxPassword || strings.ContainsAny(password, "\r\n\uFEFF"):
		return importer.Login{}, at.Errorf("must be one line of at most %d bytes", credentials.MaxPassword)
	}
	// The number keeps names apart once cut short, or where letter case is ignored.
	file := fmt.Sprintf("password-%d-%.64s", len(c.Files)+1, url.QueryEscape(name))
	c.Files = append(c.Files, importer.File{Name: file, Content: []byte(from.RedisAuth + "\n"), Secret: true})
	c.note(at, "moved to the file %s; as before, clients log in with it too", file)
	return importer.Login{PasswordFile: file}, nil
}

func convertListener(name string, from sourcePool, p pool, at yamlfile.Position) (importer.Listener, error) {
	address, mode, err := parseListen(from.Listen)
	if err != nil {
		return importer.Listener{}, at.Key("listen").Errorf("%v", err)
	}
	l := importer.Listener{Protocol: p.Protocol, Address: address, SocketMode: mode, Pool: name}
	if p.Auth != (importer.Login{}) {
		l.Users = []importer.Login{p.Auth}
	}
	return l, nil
}

// checkPool has the routing document's own rules judge a pool, and reports a
// fault at the line that it came from. Keys and lists keep their names and order.
func checkPool(name string, p pool, at yamlfile.Position) error {
	err := routingDocument{Pools: map[string]pool{name: p}}.Check()
	var fault *yamlfile.Error
	if !errors.As(err, &fault) {
		return err
	}
	var i int
	if _, index := cutLast(fault.Path, ".servers"); strings.HasPrefix(index, "[") {
		_, _ = fmt.Sscanf(index, "[%d]", &i) // the first will do
		at = at.Key("servers").Index(i)
	} else if strings.HasSuffix(fault.Path, ".hash_tag") {
		at = at.Key("hash_tag")
	}
	return at.Errorf("%s", fault.Cause)
}
