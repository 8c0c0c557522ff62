package daemon

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/daemon/handover"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/proxy"
	"github.com/cacheproxy/cacheproxy/internal/proxy/clustermode"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// listeners open at the first plan that has all their pools.
type listeners struct {
	configs []config.Listener
	needs   []plan.Need
	process *handover.Process
	keyring *credentials.Keyring
	failed  chan<- error
	log     *zap.Logger

	mu       sync.Mutex
	opened   bool
	closed   bool
	notReady error

	// nodes are those with cluster_mode, once open. The fleet has been told of advertised.
	nodes, advertised []plan.ClusterNode
}

func newListeners(configs []config.Listener, process *handover.Process, keyring *credentials.Keyring, failed chan<- error, log *zap.Logger) *listeners {
	l := &listeners{configs: configs, process: process, keyring: keyring, failed: failed, log: log, notReady: errors.New("not listening yet")}
	for _, c := range configs {
		l.needs = append(l.needs, plan.Need{Pool: c.Pool, Protocol: c.Protocol})
	}
	return l
}

// follow hears of each plan once the data path has it.
func (l *listeners) follow(view *plan.View, dataPath *proxy.Proxy) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return
	}
	if l.notReady = cmp.Or(plan.CheckNeeds(l.needs, view.Table), view.Table.CheckSecrets(l.keyring.Vet)); l.notReady != nil {
		l.log.Error("not ready: the routing document does not suit this proxy", zap.Error(l.notReady))
		if !l.opened && l.process.IsSuccessor() { // whoever asked for the restart is waiting to hear
			l.closed = true
			l.failed <- l.notReady
		}
	} else if !l.opened {
		l.opened = true
		if l.notReady = l.listen(dataPath); l.notReady != nil {
			l.closed = true
			l.failed <- l.notReady
		}
	}
}

// listen accepts nobody until nothing can fail any more, so that a successor
// that gives up has taken no client from its predecessor.
func (l *listeners) listen(dataPath *proxy.Proxy) (err error) {
	var sockets []net.Listener
	defer func() {
		if err != nil {
			for _, socket := range sockets {
				_ = socket.Close()
			}
		}
	}()
	for _, c := range l.configs {
		socket, err := l.open(&c)
		if err != nil {
			return fmt.Errorf("%s listener on %s, for pool %q: %w", c.Protocol, c.Address, c.Pool, err)
		}
		sockets = append(sockets, socket)
	}
	if err := l.process.Ready(); err != nil {
		return err
	}
	for i, c := range l.configs {
		if c.ClusterMode {
			c.Advertise = clustermode.Advertised(&c, sockets[i].Addr())
			l.nodes = append(l.nodes, clustermode.NodeOf(&c))
			l.log.Info("advertising to Cluster clients", zap.String("as", c.Advertise), zap.String("pool", c.Pool))
		}
		dataPath.Serve(sockets[i], c)
		l.log.Info("listening", zap.String("protocol", string(c.Protocol)), zap.Stringer("address", sockets[i].Addr()), zap.String("pool", c.Pool))
	}
	return nil
}

func (l *listeners) open(c *config.Listener) (net.Listener, error) {
	network, address := routing.SplitAddress(c.Address)
	socket, err := l.process.Listen(network, address)
	if err != nil || c.Mode() == 0 {
		return socket, err
	}
	if err := os.Chmod(address, c.Mode()); err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return socket, nil
}

// close ends readiness, and makes sure that no listener opens later.
func (l *listeners) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed, l.notReady = true, errors.New("draining")
}

func (l *listeners) ready() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.notReady
}
