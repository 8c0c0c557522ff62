package config

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

const maxUserName = 255

// User is someone who may log in to a listener.
type User struct {
	Name string `yaml:"name" default:"default"`
	credentials.Secret
	ReadOnly    bool     `yaml:"read_only" notnull:"true"`
	KeyPrefixes []string `yaml:"key_prefixes" notnull:"true"` // nil allows every key

	// Password is set by OpenCredentials.
	Password *credentials.Source[credentials.Password]
}

// Authenticate returns the listener's user with a name and password, or nil. An unknown
// name takes as long as a wrong password.
func (l *Listener) Authenticate(name string, attempt []byte) (user *User) {
	var password credentials.Password
	for i := range l.Users {
		if l.Users[i].Name == name {
			user, password = &l.Users[i], l.Users[i].Password.Current()
		}
	}
	if !password.Matches(attempt) {
		return nil
	}
	return user
}

// AdminLogin is who may see key names and profiles on the admin port.
type AdminLogin struct {
	Username string `yaml:"username" default:"admin"`
	credentials.Secret

	// Password is set by OpenCredentials.
	Password *credentials.Source[credentials.Password]
}

// HidesKeys reports whether key names are kept from everyone.
func (c *Config) HidesKeys() bool { return c.HideKeys != nil && *c.HideKeys }

// TrustsAdminReaders reports whether the admin port needs no login, given whether
// it is bound to loopback.
func (c *Config) TrustsAdminReaders(loopback bool) bool {
	return c.AdminLogin == nil && (loopback || c.HideKeys != nil && !*c.HideKeys)
}

func (c *Config) resolveAdminLogin(root yamlfile.Position, dir string) error {
	login, at := c.AdminLogin, root.Key("admin_login")
	if login == nil {
		return nil
	}
	if login.Username == "" || strings.Contains(login.Username, ":") {
		return at.Key("username").Errorf("must not be empty, and HTTP allows no colon in it")
	}
	anchor(dir, &login.PasswordFile)
	return login.Check(at)
}

func (l *Listener) resolveAccess(at yamlfile.Position, dir string) error {
	if l.TLS != nil {
		if l.TLS.CertFile == "" || l.TLS.KeyFile == "" {
			return at.Key("tls").Errorf("cert_file and key_file must name files")
		}
		if ca := at.Key("tls").Key("client_ca_file"); ca.Present() && l.TLS.ClientCAFile == "" {
			return ca.Errorf("must name a file; to admit clients with no certificate, leave the key out")
		}
		anchor(dir, &l.TLS.CertFile, &l.TLS.KeyFile, &l.TLS.ClientCAFile)
	}
	switch at = at.Key("users"); {
	case !at.Present():
		return nil
	case len(l.Users) == 0:
		return at.Errorf("there must be at least one user; to admit everyone, leave the key out")
	}
	for i := range l.Users {
		user := &l.Users[i]
		if slices.ContainsFunc(l.Users[:i], func(other User) bool { return other.Name == user.Name }) {
			return at.Index(i).Key("name").Errorf("duplicate user %q", user.Name)
		}
		if err := user.resolve(at.Index(i), dir); err != nil {
			return err
		}
	}
	return nil
}

func (u *User) resolve(at yamlfile.Position, dir string) error {
	if u.Name == "" || len(u.Name) > maxUserName || strings.ContainsFunc(u.Name, func(r rune) bool { return r < '!' || r > '~' }) {
		return at.Key("name").Errorf("must be 1 to %d printable ASCII characters, with no space", maxUserName)
	}
	prefixes := at.Key("key_prefixes")
	if prefixes.Present() && len(u.KeyPrefixes) == 0 {
		return prefixes.Errorf("there must be at least one prefix; to allow every key, leave the key out")
	}
	for i, prefix := range u.KeyPrefixes {
		if prefix == "" || strings.HasSuffix(prefix, "*") {
			return prefixes.Index(i).Errorf(`must be the plain start of a key, such as "app:", not empty and with no * at its end`)
		}
	}
	anchor(dir, &u.PasswordFile)
	return u.Check(at)
}

func (e *Etcd) resolveTLS(at yamlfile.Position, dir string) error {
	if e.TLS == nil {
		return nil
	}
	if i := slices.IndexFunc(e.Endpoints, func(endpoint string) bool { return strings.HasPrefix(endpoint, "http://") }); i >= 0 {
		return at.Key("endpoints").Index(i).Errorf("http:// would turn tls off; write host:port")
	}
	anchor(dir, &e.TLS.CAFile, &e.TLS.CertFile, &e.TLS.KeyFile)
	return e.TLS.Check(at.Key("tls"))
}

// OpenCredentials reads the process's own certificates and passwords. Only a daemon needs them.
func (c *Config) OpenCredentials(k *credentials.Keyring) error {
	if login := c.AdminLogin; login != nil {
		var err error
		if login.Password, err = login.Open(k); err != nil {
			return fmt.Errorf("admin_login: %w", err)
		}
	}
	for _, listener := range c.Listeners {
		if listener.TLS != nil {
			if _, err := listener.TLS.Open(k); err != nil {
				return fmt.Errorf("tls of the listener on %s: %w", listener.Address, err)
			}
		}
		for i := range listener.Users {
			user := &listener.Users[i]
			var err error
			if user.Password, err = user.Open(k); err != nil {
				return fmt.Errorf("user %q of the listener on %s: %w", user.Name, listener.Address, err)
			}
		}
	}
	return nil
}

func (e *Etcd) resolveAllowlist(at yamlfile.Position, dir string) error {
	files := at.Key("allow_files")
	if !files.Present() {
		e.AllowFiles = []string{"."}
	}
	for i, path := range e.AllowFiles {
		if path == "" {
			return files.Index(i).Errorf("must name a file or a directory")
		}
		e.AllowFiles[i] = filepath.Clean(credentials.Anchor(dir, path))
	}
	for i, name := range e.AllowEnv {
		if err := credentials.CheckVariable(name, at.Key("allow_env").Index(i)); err != nil {
			return err
		}
	}
	return nil
}

// Allowlist returns what the routing document may name. It is nil with a
// routing_file, which is the host's own.
func (c *Config) Allowlist() *credentials.Allowlist {
	if c.Etcd == nil {
		return nil
	}
	own := []string{c.path, c.Etcd.PasswordFile}
	if c.Etcd.TLS != nil {
		own = append(own, c.Etcd.TLS.KeyFile)
	}
	if c.AdminLogin != nil {
		own = append(own, c.AdminLogin.PasswordFile)
	}
	for _, listener := range c.Listeners {
		if listener.TLS != nil {
			own = append(own, listener.TLS.KeyFile)
		}
		for _, user := range listener.Users {
			own = append(own, user.PasswordFile)
		}
	}
	a := &credentials.Allowlist{Directory: c.routingDir, Files: c.Etcd.AllowFiles, Variables: c.Etcd.AllowEnv}
	for _, path := range own {
		if path != "" && !slices.Contains(a.Own, path) {
			a.Own = append(a.Own, path)
		}
	}
	return a
}

// NewKeyring returns one that knows where the routing document's files are, and
// which it may read.
func (c *Config) NewKeyring() *credentials.Keyring {
	return credentials.NewKeyring(c.routingDir, c.Allowlist())
}
