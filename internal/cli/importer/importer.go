// Package importer has what the converters of other proxies' configurations share:
// the files that they write, and the report that goes with those.
package importer

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// The names of the two files that every conversion has.
const (
	ProcessFile = "cacheproxy.yaml"
	RoutingFile = "routing.yaml"
)

// ItemSizeNote is for every conversion that has a memcached pool.
const ItemSizeNote = "memcached values over 1 MiB are refused; if the servers run with -I, raise limits.max_item_size to match"

// A Conversion is a set of files, and what their reader should know.
type Conversion struct {
	Files []File
	// Notes has a line for each setting that is dropped or works differently.
	Notes []string
	// Steps has what must be done before every key is found, and none is stale.
	Steps []string
}

// A File belongs in one directory with the others.
type File struct {
	Name    string
	Content []byte
	Secret  bool
}

// Process is the part of a process file that a conversion writes.
type Process struct {
	Admin       string     `yaml:"admin"`
	RoutingFile string     `yaml:"routing_file,omitempty"`
	Etcd        *Etcd      `yaml:"etcd,omitempty,flow"`
	Listeners   []Listener `yaml:"listeners"`
}

// Etcd takes the place of the routing file, for a document that needs a fleet.
type Etcd struct {
	Endpoints []string `yaml:"endpoints"`
}

// A Listener is one of a Process.
type Listener struct {
	Protocol   protocol.Name `yaml:"protocol"`
	Address    string        `yaml:"address"`
	SocketMode string        `yaml:"socket_mode,omitempty"`
	Pool       string        `yaml:"pool"`
	Users      []Login       `yaml:"users,omitempty"`
}

// A Login names one of the Files.
type Login struct {
	PasswordFile string `yaml:"password_file"`
}

// A Document is a routing document, with each converter's own kind of pool.
type Document[Pool any] struct {
	Pools map[string]Pool `yaml:"pools"`
}

// Check has the routing document's own rules judge it.
func (d Document[Pool]) Check() error {
	text, err := yamlfile.Encode(d)
	if err == nil {
		_, err = routing.Parse(text)
	}
	return err
}

// Files returns the two files, having checked that they load. header is a comment for the document.
func (d Document[Pool]) Files(header string, process Process) ([]File, error) {
	routingText, err := yamlfile.Encode(d)
	if err != nil {
		return nil, err
	}
	routingText = append([]byte(header), routingText...)
	table, err := routing.Parse(routingText)
	if err != nil {
		return nil, fmt.Errorf("the converted %s would not load: %w", RoutingFile, err)
	}
	if table.CheckWithoutEtcd() != nil {
		process.RoutingFile, process.Etcd = "", &Etcd{Endpoints: []string{"127.0.0.1:2379"}}
	}
	processText, err := yamlfile.Encode(process)
	if err != nil {
		return nil, err
	}
	if _, err := config.Parse(processText, "/"); err != nil {
		return nil, fmt.Errorf("the converted %s would not load: %w", ProcessFile, err)
	}
	return []File{{Name: RoutingFile, Content: routingText}, {Name: ProcessFile, Content: processText}}, nil
}

// Lines returns remarks in the order of the source, and each only once.
func Lines(remarks []*yamlfile.Error) (lines []string) {
	seen := map[yamlfile.Error]bool{}
	for _, remark := range slices.SortedStableFunc(slices.Values(remarks), func(a, b *yamlfile.Error) int { return a.Line - b.Line }) {
		if !seen[*remark] {
			seen[*remark], lines = true, append(lines, remark.Error())
		}
	}
	return lines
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
