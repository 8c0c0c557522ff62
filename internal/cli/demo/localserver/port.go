package localserver

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
)

// Ports come from below the range that Linux and macOS give to outgoing
// connections, so no dial can take one while its server is starting or down.
const (
	firstPort = 15000
	portCount = 17000
)

// A Port is a loopback TCP port that no other user of this package, in any
// process, is given until Release.
type Port struct {
	Addr string

	// claim is the UDP port of the same number: a lock that leaves the TCP
	// port free and that the kernel drops however its holder ends.
	claim net.PacketConn
}

// ReservePort finds a port on which nothing listens.
func ReservePort() (*Port, error) {
	var err error
	for range 200 {
		addr := net.JoinHostPort("127.0.0.1", strconv.Itoa(firstPort+rand.IntN(portCount)))
		var claim net.PacketConn
		if claim, err = net.ListenPacket("udp", addr); err != nil {
			continue
		}
		if err = CheckFree(addr); err == nil {
			return &Port{Addr: addr, claim: claim}, nil
		}
		_ = claim.Close()
	}
	return nil, fmt.Errorf("no free loopback port: %w", err)
}

// Release lets others have the port.
func (p *Port) Release() { _ = p.claim.Close() }

// CheckFree returns the reason a server could not listen on a TCP address.
func CheckFree(addr string) error {
	// A child forked between listening and closing would keep the port open
	// until it execs.
	spawning.Lock()
	defer spawning.Unlock()
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	return l.Close()
}
