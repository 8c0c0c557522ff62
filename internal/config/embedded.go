package config

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// Embedded returns the defaults for a member inside another program, which has no
// process file. etcd is checked as that file's section is, and its zero fields take the
// defaults. Relative paths start from dir, which is the default of AllowFiles unless empty.
func Embedded(etcd Etcd, dir string) (*Config, error) {
	config, err := embedded(etcd, dir)
	if fault, ok := errors.AsType[*yamlfile.Error](err); ok {
		return nil, fmt.Errorf("%s: %s", fault.Path, fault.Cause) // it has no line
	}
	return config, err
}

func embedded(etcd Etcd, dir string) (*Config, error) {
	// The decoder knows the defaults and the ranges.
	text := "listeners: []\netcd:\n  endpoints: []\n"
	if etcd.LeaseTTL != 0 {
		text += fmt.Sprintf("  lease_ttl: %v\n", etcd.LeaseTTL)
	}
	if dir == "" || len(etcd.AllowFiles) > 0 {
		text += "  allow_files: []\n"
	}
	config := &Config{Threads: 1}
	root, err := yamlfile.Decode([]byte(text), config)
	if err != nil {
		return nil, err
	}
	if config.routingDir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	etcd.Prefix, etcd.OnDetach, etcd.LeaseTTL = cmp.Or(etcd.Prefix, config.Etcd.Prefix), cmp.Or(etcd.OnDetach, config.Etcd.OnDetach), config.Etcd.LeaseTTL
	config.Etcd = &etcd
	return config, etcd.resolve(root.Key("etcd"), config.routingDir)
}
