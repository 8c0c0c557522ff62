package config

import (
	"errors"
	"path/filepath"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// resolve makes the checks that span keys, and anchors paths at dir.
func (c *Config) resolve(root yamlfile.Position, dir string) error {
	if err := c.resolveSockets(root, dir); err != nil {
		return err
	}
	if err := c.resolveAdminLogin(root, dir); err != nil {
		return err
	}
	c.listenersAt = root.Key("listeners")
	anchor(dir, &c.RoutingFile, &c.PIDFile)
	if c.routingDir = dir; c.RoutingFile != "" {
		c.routingDir = filepath.Dir(c.RoutingFile)
	}
	switch {
	case c.Etcd == nil && c.RoutingFile == "":
		return root.Errorf("set either etcd or routing_file, to say where the routing document is")
	case c.Etcd == nil:
		return nil
	case c.RoutingFile != "":
		return root.Key("routing_file").Errorf("set either etcd or routing_file, not both")
	}
	return c.Etcd.resolve(root.Key("etcd"), dir)
}

// resolveSockets checks admin and the listeners.
func (c *Config) resolveSockets(root yamlfile.Position, dir string) error {
	if len(c.Listeners) == 0 {
		return root.Key("listeners").Errorf("there must be at least one listener")
	}
	taken := make(map[string]bool)
	claim := func(address *string, at yamlfile.Position) error {
		fixed, err := resolveAddress(address, dir)
		if err != nil {
			return at.Errorf("%v", err)
		}
		if fixed && taken[*address] {
			return at.Errorf("%q is already the address of admin or another listener", *address)
		}
		taken[*address] = true
		return nil
	}
	if network, _ := routing.SplitAddress(c.Admin); network != "tcp" {
		return root.Key("admin").Errorf("must be host:port")
	}
	if err := claim(&c.Admin, root.Key("admin")); err != nil {
		return err
	}
	for i := range c.Listeners {
		listener, at := &c.Listeners[i], root.Key("listeners").Index(i)
		if err := claim(&listener.Address, at.Key("address")); err != nil {
			return err
		}
		if mode := at.Key("socket_mode"); mode.Present() && (listener.Mode() == 0 || !strings.HasPrefix(listener.Address, "unix:")) {
			return mode.Errorf("needs a unix: address, and octal permissions from 0001 to 0777, such as 0660")
		}
		if listener.Pool == "" {
			return at.Key("pool").Errorf("must name a pool of the routing document")
		}
		if err := listener.resolveClusterMode(at); err != nil {
			return err
		}
		if err := listener.resolveAccess(at, dir); err != nil {
			return err
		}
	}
	return nil
}

// resolveAddress reports whether the address is fixed, as all are but port 0.
func resolveAddress(address *string, dir string) (fixed bool, err error) {
	network, addr := routing.SplitAddress(*address)
	if network == "tcp" {
		_, port, err := routing.ParseHostPort(addr)
		return port != 0, err
	}
	if addr == "" {
		return false, errors.New("unix: must be followed by a path")
	}
	*address = "unix:" + credentials.Anchor(dir, addr)
	return true, nil
}

func (e *Etcd) resolve(at yamlfile.Position, dir string) error {
	if len(e.Endpoints) == 0 {
		return at.Key("endpoints").Errorf("there must be at least one endpoint")
	}
	for i, endpoint := range e.Endpoints {
		if err := CheckEndpoint(endpoint); err != nil {
			return at.Key("endpoints").Index(i).Errorf("%v", err)
		}
	}
	if e.Prefix = strings.TrimRight(e.Prefix, "/"); e.Prefix == "" {
		return at.Key("prefix").Errorf("must name a part of the key space, such as /cacheproxy")
	}
	if (e.Username == "") != (e.PasswordFile == "") {
		return at.Errorf("set both username and password_file, or neither")
	}
	anchor(dir, &e.PasswordFile)
	if err := e.resolveAllowlist(at, dir); err != nil {
		return err
	}
	return e.resolveTLS(at, dir)
}

// CheckEndpoint says what is wrong with an address of etcd.
func CheckEndpoint(endpoint string) error {
	return routing.CheckDialAddress(strings.TrimPrefix(strings.TrimPrefix(endpoint, "http://"), "https://"))
}

// CheckPools reports, at its line, a listener that a table cannot serve.
func (c *Config) CheckPools(table *routing.Table) error {
	for i, listener := range c.Listeners {
		switch pool, at := table.Pool(listener.Pool), c.listenersAt.Index(i); {
		case pool == nil, pool.Number > 0:
			return at.Key("pool").Errorf("the routing document has no pool %.64q; the nearest is %q", listener.Pool, yamlfile.Nearest(listener.Pool, table.Names()))
		case pool.Protocol != listener.Protocol:
			return at.Key("protocol").Errorf("pool %q speaks %s, not %s", pool.Name, pool.Protocol, listener.Protocol)
		}
	}
	return nil
}

func anchor(dir string, paths ...*string) {
	for _, path := range paths {
		*path = credentials.Anchor(dir, *path)
	}
}
