package config

import (
	"path/filepath"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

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

// ConfineRouting tells this process where the routing document's files are, and
// which it may read.
func (c *Config) ConfineRouting() {
	credentials.SetDirectory(c.routingDir)
	credentials.Confine(c.Allowlist())
}
