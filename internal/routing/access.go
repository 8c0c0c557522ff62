package routing

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// Access is what a connection to a server needs beyond its address. It names
// secrets and holds none. The zero Access is a plain connection to database 0.
type Access struct {
	Database int
	Auth     Auth // zero if there is no login
	Secure   bool // TLS applies
	TLS      credentials.PoolTLS
}

// Auth is a login. With no username it is that of Redis's default user.
type Auth struct {
	Username string `yaml:"username"`
	credentials.PoolSecret
}

// accessSpec may be embedded in a section, or be one.
type accessSpec struct {
	Database int                  `yaml:"database" min:"0" max:"2147483647"`
	Auth     *Auth                `yaml:"auth" notnull:"true"`
	TLS      *credentials.PoolTLS `yaml:"tls" notnull:"true"`
}

// access validates the spec for servers that speak a protocol.
func (s accessSpec) access(name protocol.Name, servers []Server, at yamlfile.Position) (Access, error) {
	access := Access{Database: s.Database}
	switch {
	case name != protocol.Redis && s.Database != 0:
		return access, at.Key("database").Errorf("memcached has no databases")
	case name != protocol.Redis && s.Auth != nil && (s.Auth.Username == "" || strings.Contains(s.Auth.Username, " ")):
		return access, at.Key("auth").Errorf("memcached's login needs a username, with no space")
	}
	if s.Auth != nil {
		if access.Auth = *s.Auth; !printable(s.Auth.Username) {
			return access, at.Key("auth").Key("username").Errorf("must be printable text")
		}
		if err := s.Auth.Check(at.Key("auth")); err != nil {
			return access, err
		}
	}
	if s.TLS == nil {
		return access, nil
	}
	access.Secure, access.TLS = true, *s.TLS
	hostless := func(server Server) bool { return strings.HasPrefix(server.Address, "unix:") }
	if s.TLS.ServerName == "" && slices.ContainsFunc(servers, hostless) {
		return access, at.Key("tls").Errorf("a unix: address has no host to check a certificate against; set server_name")
	}
	return access, s.TLS.Check(at.Key("tls"))
}

// CheckSecrets returns the first objection to a file or variable that the table
// names. It asks once about each.
func (t *Table) CheckSecrets(vet func(credentials.Reference) error) error {
	asked := map[credentials.Reference]bool{}
	for _, pool := range t.Pools {
		for _, access := range []Access{pool.Access, pool.SentinelAccess} {
			for _, r := range slices.Concat(access.Auth.References(), access.TLS.References()) {
				if asked[r] {
					continue
				}
				if err := vet(r); err != nil {
					return fmt.Errorf("pool %q: %w", pool.Name, err)
				}
				asked[r] = true
			}
		}
	}
	return nil
}
