package routing

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

// SplitAddress turns host:port or unix:/path into net.Dial's arguments.
func SplitAddress(address string) (network, addr string) {
	if path, isUnix := strings.CutPrefix(address, "unix:"); isUnix {
		return "unix", path
	}
	return "tcp", address
}

// CheckDialAddress says what is wrong with an address to connect to.
func CheckDialAddress(address string) error {
	network, addr := SplitAddress(address)
	if network == "unix" {
		// The document is shared, so there is nothing for a path to be relative to.
		if !strings.HasPrefix(addr, "/") || !printable(addr) {
			return fmt.Errorf("%.80q needs an absolute path, as in unix:/run/redis.sock", address)
		}
		return nil
	}
	host, port, err := ParseHostPort(addr)
	if err == nil && (host == "" || port == 0) {
		return fmt.Errorf("%.80q needs a host, and a port other than 0", address)
	}
	return err
}

var hostName = regexp.MustCompile(`^[\w.-]{0,253}$`)

// ParseHostPort checks the form of a TCP address without resolving it. The host
// may be empty and the port 0.
func ParseHostPort(address string) (host string, port int, err error) {
	if strings.Contains(address, "@") {
		// Not quoted, since it may hold a password.
		return "", 0, errors.New("an address is host:port, with no user or password")
	}
	host, digits, err := net.SplitHostPort(address)
	if err != nil || strings.Contains(address, "/") {
		return "", 0, fmt.Errorf("%.80q is not of the form host:port or [IPv6]:port", address)
	}
	number, err := strconv.ParseUint(digits, 10, 16)
	if err != nil {
		return "", 0, fmt.Errorf("the port in %.80q is not a number up to 65535", address)
	}
	if _, err := netip.ParseAddr(host); !printable(host) || err != nil && !hostName.MatchString(host) {
		return "", 0, fmt.Errorf("%.80q is not a host name or an IP address", host)
	}
	return host, int(number), nil
}
