package handover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
)

// Listen returns the predecessor's socket on the address, or else a new one.
// Calls must not overlap.
func (p *Process) Listen(network, address string) (net.Listener, error) {
	name := address
	if network == "tcp" && strings.HasSuffix(address, ":0") {
		// Several can ask for any port, and each must get its own back.
		p.anyPorts++
		name = fmt.Sprint(address, " #", p.anyPorts)
	}
	return p.upgrader.ListenWithCallback(network, name, func(string, string) (net.Listener, error) {
		if network == "unix" {
			removeDeadSocket(address)
		}
		return new(net.ListenConfig).Listen(context.Background(), network, address)
	})
}

// removeDeadSocket clears away the socket file of a process that was killed.
func removeDeadSocket(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeSocket {
		return
	}
	conn, err := new(net.Dialer).DialContext(context.Background(), "unix", path)
	if err == nil {
		_ = conn.Close()
	} else if errors.Is(err, syscall.ECONNREFUSED) {
		_ = os.Remove(path)
	}
}
