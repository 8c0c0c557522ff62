package twemproxy

import "github.com/cacheproxy/cacheproxy/internal/protocol"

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
