package config

import (
	"net"
	"net/netip"
	"regexp"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// hostName takes no bare number, which is more likely meant as a port.
var hostName = regexp.MustCompile(`^[\w.-]{0,200}[A-Za-z][\w.-]{0,52}$`)

// resolveClusterMode leaves Advertise as host:port, a bare host, or empty.
func (l *Listener) resolveClusterMode(at yamlfile.Position) error {
	switch network, _ := routing.SplitAddress(l.Address); {
	case !l.ClusterMode && l.Advertise != "":
		return at.Key("advertise").Errorf("needs cluster_mode: true")
	case !l.ClusterMode:
		return nil
	case l.Protocol != protocol.Redis:
		return at.Key("cluster_mode").Errorf("only a redis listener can look like a Cluster")
	case network != "tcp":
		return at.Key("cluster_mode").Errorf("needs a host:port address, since Cluster clients cannot be sent to a unix socket")
	case l.Advertise == "":
		return nil
	}
	host, _, err := net.SplitHostPort(l.Advertise)
	if err != nil {
		host = strings.TrimSuffix(strings.TrimPrefix(l.Advertise, "["), "]")
		l.Advertise = host
	} else if _, port, err := routing.ParseHostPort(l.Advertise); err != nil || port == 0 {
		return at.Key("advertise").Errorf("must be a host, or host:port with a port from 1 to 65535, not %.64q", l.Advertise)
	}
	if ip, err := netip.ParseAddr(host); err != nil && !hostName.MatchString(host) || ip.IsUnspecified() || ip.Zone() != "" {
		return at.Key("advertise").Errorf("must be the host, or host:port, at which clients reach this listener, not %.64q", l.Advertise)
	}
	return nil
}
