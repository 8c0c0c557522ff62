// Package handover lets a process give its listening sockets to a successor, so
// that they never close, and keeps the service manager informed.
//
//	predecessor: Restart ─ starts the program again ─────────▶ Replaced closes
//	successor:              New ─ Listen inherits ─ Ready ─┘
//
// Both accept from the same sockets for a moment. Until Ready, the successor can
// fail without harm.
package handover

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/cloudflare/tableflip"
	systemd "github.com/coreos/go-systemd/v22/daemon"
	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	// readyTimeout is how long a successor has before it is killed.
	readyTimeout = time.Minute
	retryDelay   = 50 * time.Millisecond
)

// Process is this process's place in a line of restarts.
type Process struct {
	upgrader *tableflip.Upgrader
	pidFile  string
	log      *zap.Logger

	anyPorts int // listeners on port 0 so far
	ready    atomic.Bool
	replaced chan struct{}
}

// New takes up what a predecessor left, if there is one. Call it once.
func New(pidFile string, log *zap.Logger) (*Process, error) {
	upgrader, err := tableflip.New(tableflip.Options{UpgradeTimeout: readyTimeout, PIDFile: pidFile})
	if err != nil {
		return nil, fmt.Errorf("taking over from the previous process: %w", err)
	}
	return &Process{upgrader: upgrader, pidFile: pidFile, log: log, replaced: make(chan struct{})}, nil
}

// IsSuccessor reports whether a restart started this process.
func (p *Process) IsSuccessor() bool { return p.upgrader.HasParent() }

// Ready says that every listener accepts. A predecessor then stops accepting.
func (p *Process) Ready() error {
	// First, or systemd could take the predecessor's exit for the service's.
	p.claimService("serving")
	if err := p.upgrader.Ready(); err != nil {
		return err
	}
	p.ready.Store(true)
	return nil
}

// Restart starts a successor and waits until it is ready. After an error this
// process serves on as before. It waits for its own turn: until this process is
// ready and its predecessor has gone.
func (p *Process) Restart(ctx context.Context) error {
	if os.Getpid() == 1 {
		return errors.New("this is process 1, whose exit would end its successor: replace the container instead")
	}
	err := p.upgrader.Upgrade()
	for ; tooEarly(err); err = p.upgrader.Upgrade() {
		if wakeup.Sleep(ctx, retryDelay); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	if err == nil {
		close(p.replaced)
	}
	return err
}

// tooEarly goes by the text because tableflip exports neither error.
func tooEarly(err error) bool {
	return err != nil && (err.Error() == "parent hasn't exited" || err.Error() == "process is not ready yet")
}

// RestartFailed puts the cause where `systemctl status` shows it.
func (p *Process) RestartFailed(cause error) {
	if p.ready.Load() {
		p.claimService(fmt.Sprintf("serving; the last restart failed: %q", cause))
	}
}

// Replaced closes once a successor accepts in this process's place.
func (p *Process) Replaced() <-chan struct{} { return p.replaced }

// IsReplaced reports whether Replaced has closed.
func (p *Process) IsReplaced() bool {
	select {
	case <-p.replaced:
		return true
	default:
		return false
	}
}

// Abort ends any Restart under way, killing the successor, and gives up the
// sockets kept for one.
func (p *Process) Abort() {
	// Stopping unlinks the unix sockets, which are still the predecessor's.
	if p.IsSuccessor() && !p.ready.Load() {
		return
	}
	p.upgrader.Stop()
	<-p.upgrader.Exit()
}

// Stopping says that the service is ending, unless another process carries it
// on. Call it after Abort, once Restart has returned.
func (p *Process) Stopping() {
	if !p.ready.Load() || p.IsReplaced() {
		return
	}
	p.notify(systemd.SdNotifyStopping + "\nSTATUS=draining")
	if p.pidFile != "" {
		_ = os.Remove(p.pidFile)
	}
}

func (p *Process) claimService(status string) {
	p.notify(fmt.Sprintf("MAINPID=%d\n%s\nSTATUS=%s", os.Getpid(), systemd.SdNotifyReady, status))
}

// notify does nothing outside systemd.
func (p *Process) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		p.log.Warn("cannot notify systemd", zap.Error(err))
	}
}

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
