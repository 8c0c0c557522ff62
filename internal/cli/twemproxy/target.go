package twemproxy

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// These are the parts of the two files that a conversion writes.

type processFile struct {
	Admin       string     `yaml:"admin"`
	RoutingFile string     `yaml:"routing_file"`
	Listeners   []listener `yaml:"listeners"`
}

type listener struct {
	Protocol   protocol.Name `yaml:"protocol"`
	Address    string        `yaml:"address"`
	SocketMode string        `yaml:"socket_mode,omitempty"`
	Pool       string        `yaml:"pool"`
	Users      []login       `yaml:"users,omitempty"`
}

type login struct {
	PasswordFile string `yaml:"password_file"`
}

type routingDocument struct {
	Pools map[string]pool `yaml:"pools"`
}

type pool struct {
	Protocol  protocol.Name `yaml:"protocol"`
	Placement string        `yaml:"placement"`
	Hash      string        `yaml:"hash"`
	HashTag   string        `yaml:"hash_tag,omitempty"`
	Timeout   string        `yaml:"timeout"`
	Database  int           `yaml:"database,omitempty"`
	Auth      login         `yaml:"auth,omitempty,flow"`
	HotKeys   hotKeys       `yaml:"hot_keys,flow"`
	Failover  failover      `yaml:"failover,omitempty,flow"`
	Servers   []server      `yaml:"servers"`
}

type hotKeys struct {
	Mode string `yaml:"mode"`
}

type failover struct {
	To string `yaml:"to"`
}

type server struct {
	Name    string `yaml:"name,omitempty"`
	Address string `yaml:"address"`
	Weight  int    `yaml:"weight"`
}

// Write puts the files in a directory, which it makes if need be. Unless told
// to overwrite, it writes none if any is there already.
func (c *Conversion) Write(dir string, overwrite bool) (paths []string, err error) {
	for _, file := range c.Files {
		path := filepath.Join(dir, file.Name)
		if _, err := os.Lstat(path); err == nil && !overwrite {
			return nil, fmt.Errorf("%s exists; choose another directory, or pass --force", path)
		}
		paths = append(paths, path)
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	for i, file := range c.Files {
		if err := file.replace(paths[i]); err != nil {
			return nil, err
		}
	}
	return paths, nil
}

// replace renames a new file into place, so that a running proxy never reads
// half of one, and a secret never takes an older file's mode.
func (f File) replace(path string) error {
	temporary, err := os.CreateTemp(filepath.Dir(path), ".import-")
	if err != nil {
		return err
	}
	defer os.Remove(temporary.Name())
	if _, err = temporary.Write(f.Content); err == nil && !f.Secret {
		err = temporary.Chmod(0o644)
	}
	if err = errors.Join(err, temporary.Close()); err != nil {
		return err
	}
	return os.Rename(temporary.Name(), path)
}
