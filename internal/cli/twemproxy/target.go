package twemproxy

import (
	"github.com/cacheproxy/cacheproxy/internal/cli/importer"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// These are the parts of the routing document that a conversion writes.

type routingDocument = importer.Document[pool]

type pool struct {
	Protocol  protocol.Name  `yaml:"protocol"`
	Placement string         `yaml:"placement"`
	Hash      string         `yaml:"hash"`
	HashTag   string         `yaml:"hash_tag,omitempty"`
	Timeout   string         `yaml:"timeout"`
	Database  int            `yaml:"database,omitempty"`
	Auth      importer.Login `yaml:"auth,omitempty,flow"`
	HotKeys   hotKeys        `yaml:"hot_keys,flow"`
	Failover  failover       `yaml:"failover,omitempty,flow"`
	Servers   []server       `yaml:"servers"`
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
