// Package twemproxy converts a nutcracker.yml into files that put every key on
// the server where twemproxy 0.5.0 has it.
package twemproxy

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// sourcePool has every setting of a twemproxy pool.
type sourcePool struct {
	Listen       string   `yaml:"listen" required:"true"`
	Servers      []string `yaml:"servers" required:"true"`
	Hash         string   `yaml:"hash" default:"fnv1a_64" oneof:"one_at_a_time md5 crc16 crc32 crc32a fnv1_64 fnv1a_64 fnv1_32 fnv1a_32 hsieh murmur jenkins"`
	HashTag      string   `yaml:"hash_tag" notnull:"true"`
	Distribution string   `yaml:"distribution" default:"ketama" oneof:"ketama modula random"`
	Timeout      int      `yaml:"timeout" min:"0" max:"2147483647"` // milliseconds; 0 waits for ever
	Redis        bool     `yaml:"redis"`
	RedisAuth    string   `yaml:"redis_auth" notnull:"true"`
	RedisDB      int      `yaml:"redis_db" min:"0" max:"2147483647"`
	AutoEject    bool     `yaml:"auto_eject_hosts"`

	// These have no equivalent.
	Backlog            int  `yaml:"backlog" min:"0"`
	ClientConnections  int  `yaml:"client_connections" min:"0"`
	TCPKeepalive       bool `yaml:"tcpkeepalive"`
	ReusePort          bool `yaml:"reuseport"`
	Preconnect         bool `yaml:"preconnect"`
	ServerConnections  int  `yaml:"server_connections" min:"1"`
	ServerRetryTimeout int  `yaml:"server_retry_timeout" min:"0"`
	ServerFailureLimit int  `yaml:"server_failure_limit" min:"0"`
}

// dropped says what happens in place of each setting that has no equivalent.
var dropped = []struct{ key, instead string }{
	{"backlog", "listeners use the system's maximum"},
	{"client_connections", "twemproxy ignores it too; limits.max_clients bounds the whole process"},
	{"tcpkeepalive", "the proxy finds dead servers by its own heartbeat"},
	{"reuseport", "one process uses every CPU"},
	{"preconnect", "the proxy connects to servers as it needs them"},
	{"server_connections", "each event loop keeps one connection to each server"},
	{"server_retry_timeout", "a failed server is probed, and used again once it answers"},
	{"server_failure_limit", "a circuit breaker decides when a server has failed"},
}

// cutLast is strings.Cut from the right, which is how twemproxy reads addresses.
func cutLast(text, separator string) (before, after string) {
	if i := strings.LastIndex(text, separator); i >= 0 {
		return text[:i], text[i+len(separator):]
	}
	return text, ""
}

// parseListen reads "host:port" or "/path [mode]".
func parseListen(text string) (address, mode string, err error) {
	if text = strings.TrimSpace(text); strings.HasPrefix(text, "/") {
		path, digits := cutLast(text, " ")
		switch bits, err := strconv.ParseUint(cmp.Or(digits, "0"), 8, 9); {
		case err != nil:
			return "", "", fmt.Errorf("%.8q is not octal permissions, such as 0660", digits)
		case bits != 0:
			mode = fmt.Sprintf("%04o", bits)
		}
		return "unix:" + strings.TrimSpace(path), mode, nil
	}
	if strings.LastIndex(text, ":") == 0 {
		text = "0.0.0.0" + text
	}
	address, err = parseHostPort(text)
	return address, "", err
}

// parseHostPort takes an IPv6 host as twemproxy does, without brackets.
func parseHostPort(text string) (string, error) {
	host, digits := cutLast(text, ":")
	port, err := strconv.ParseUint(digits, 10, 16)
	if err != nil || port == 0 {
		return "", errors.New("expected host:port, with a port from 1 to 65535")
	}
	address := net.JoinHostPort(host, strconv.FormatUint(port, 10))
	return address, routing.CheckDialAddress(address)
}

// parseServer reads "host:port:weight [name]" or "/path:weight [name]".
func parseServer(text string) (server, error) {
	located, name := cutLast(strings.TrimSpace(text), " ")
	place, digits := cutLast(strings.TrimSpace(located), ":")
	weight, err := strconv.ParseUint(digits, 10, 31)
	isUnix := strings.HasPrefix(place, "/")
	if err != nil || weight == 0 || !isUnix && !strings.Contains(place, ":") {
		return server{}, fmt.Errorf("%.80q is not host:port:weight or /path:weight, with a weight above 0 and then perhaps a name", text)
	}
	s := server{Name: name, Address: "unix:" + place, Weight: int(weight)}
	if isUnix {
		return s, nil
	}
	if s.Address, err = parseHostPort(place); err != nil {
		return s, err
	}
	// An unnamed server is hashed as it is spelt, and the address has lost any
	// zeros before the port.
	if _, port := cutLast(place, ":"); name == "" && port[0] == '0' && !strings.HasSuffix(s.Address, ":11211") {
		s.Name = place
	}
	return s, nil
}
