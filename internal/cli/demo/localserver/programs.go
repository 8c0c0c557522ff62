package localserver

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const probeTimeout = 2 * time.Second

var installHints = map[string]string{
	"redis-server":    "apt-get install redis-server (macOS: brew install redis)",
	"redis-cli":       "apt-get install redis-tools (macOS: brew install redis)",
	"redis-benchmark": "apt-get install redis-tools (macOS: brew install redis)",
	"memcached":       "apt-get install memcached (macOS: brew install memcached)",
	"etcd":            "apt-get install etcd-server (macOS: brew install etcd)",
	"nutcracker":      "apt-get install nutcracker, which puts it in /usr/sbin (macOS: brew install nutcracker)",
	"etcdctl":         "apt-get install etcd-client (macOS: brew install etcd)",
}

// Find returns the path of a program, or an error that says how to install it.
func Find(program string) (string, error) {
	path, err := exec.LookPath(program)
	if hint, known := installHints[program]; err != nil && known {
		return "", fmt.Errorf("%s is not on the PATH; install it with: %s", program, hint)
	}
	return path, err
}

// Redis describes a redis-server that keeps nothing on disk.
func Redis(addr string, args ...string) Spec {
	own := []string{"--save", ""}
	if path, isUnix := strings.CutPrefix(addr, "unix:"); isUnix {
		own = append(own, "--port", "0", "--unixsocket", path)
	} else {
		host, port, _ := net.SplitHostPort(addr)
		own = append(own, "--bind", host, "--port", port)
	}
	ready := Answers(addr, "PING\r\n", "+PONG", "-NOAUTH")
	return Spec{Program: "redis-server", Args: append(own, args...), Addr: addr, Ready: ready}
}

// Memcached describes a memcached with one worker thread.
func Memcached(addr string, args ...string) Spec {
	own := []string{"-U", "0", "-t", "1"}
	if os.Geteuid() == 0 {
		// memcached wants root to name a user, and becoming another one
		// would clear the parent-death signal.
		own = append(own, "-u", "root")
	}
	if path, isUnix := strings.CutPrefix(addr, "unix:"); isUnix {
		own = append(own, "-s", path)
	} else {
		host, port, _ := net.SplitHostPort(addr)
		own = append(own, "-l", host, "-p", port)
	}
	ready := Answers(addr, "version\r\n", "VERSION")
	return Spec{Program: "memcached", Args: append(own, args...), Addr: addr, Ready: ready}
}

// Etcd describes a one-member etcd that elects itself quickly and grants
// leases as short as a second. Its data survives a Restart.
func Etcd(addr, peerAddr string, args ...string) Spec {
	client, peer := "http://"+addr, "http://"+peerAddr
	own := []string{
		"--name", "local", "--data-dir", "data", "--logger", "zap",
		"--listen-client-urls", client, "--advertise-client-urls", client,
		"--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer,
		"--initial-cluster", "local=" + peer,
		"--heartbeat-interval", "10", "--election-timeout", "100",
	}
	env := []string{"ETCD_UNSUPPORTED_ARCH=" + runtime.GOARCH} // without which etcd 3.4 does not start on arm64
	return Spec{Program: "etcd", Args: append(own, args...), Env: env, Addr: addr, Ready: ServesOK(client + "/health")}
}

// Answers returns a readiness check that sends a request and wants a line that
// starts with one of the prefixes. With no request it only connects.
func Answers(addr, request string, prefixes ...string) func() error {
	return func() error {
		network, address := routing.SplitAddress(addr)
		conn, err := net.DialTimeout(network, address, probeTimeout)
		if err != nil {
			return err
		}
		defer conn.Close()
		if request == "" {
			return nil
		}
		_ = conn.SetDeadline(time.Now().Add(probeTimeout))
		if _, err := io.WriteString(conn, request); err != nil {
			return err
		}
		line, err := bufio.NewReader(conn).ReadString('\n')
		if err != nil {
			return err
		}
		for _, prefix := range prefixes {
			if strings.HasPrefix(line, prefix) {
				return nil
			}
		}
		return fmt.Errorf("%s answered %q", addr, line)
	}
}

// ServesOK returns a readiness check that wants status 200 from a URL.
func ServesOK(url string) func() error {
	client := &http.Client{Timeout: probeTimeout, Transport: &http.Transport{DisableKeepAlives: true}}
	return func() error {
		resp, err := client.Get(url)
		if err != nil {
			return err
		}
		defer resp.Body.Close()
		if resp.StatusCode != http.StatusOK {
			return fmt.Errorf("%s answered %s", url, resp.Status)
		}
		return nil
	}
}
