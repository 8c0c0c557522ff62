package demo

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
)

const (
	processFile = "cacheproxy.yaml"
	firstFile   = "routing.yaml"
	grownFile   = "routing-grown.yaml"
)

func (d *demo) writeFiles() error {
	process := fmt.Sprintf(`admin: %q
threads: 2
zone: %s
etcd: {endpoints: [%q]}
listeners:
  - {protocol: redis, address: %q, pool: main}
  - {protocol: memcached, address: %q, pool: pages}
`, d.Admin, proxyZone, d.Etcd, d.Redis, d.Memcached)

	return errors.Join(
		os.WriteFile(d.path(processFile), []byte(process), 0o600),
		os.WriteFile(d.path(firstFile), []byte(d.firstRouting()), 0o600),
		os.WriteFile(d.path(grownFile), []byte(d.routing(d.redis)), 0o600),
	)
}

func (d *demo) firstRouting() string { return d.routing(d.redis[:redisServers-1]) }

func (d *demo) routing(redis []string) string {
	var text strings.Builder
	text.WriteString("pools:\n  main:\n    protocol: redis\n    servers:\n")
	for i, addr := range redis {
		fmt.Fprintf(&text, "      - {name: redis-%d, address: %s}\n", i+1, addr)
	}
	fmt.Fprintf(&text, "  %s:\n    protocol: memcached\n    replication: {factor: 2}\n", replicatedPool)
	text.WriteString("    reshard_rate: 1000 # slow enough to watch a refill\n    servers:\n")
	for i, addr := range d.memcached {
		zone := []string{proxyZone, otherZone}[i/serversPerZone]
		fmt.Fprintf(&text, "      - {name: %s%d, address: %s, zone: %[1]s}\n", zone, i%serversPerZone+1, addr)
	}
	return text.String()
}

// The lines to paste are those indented by four spaces.
const instructions = `
cacheproxy is running, and a request in each protocol went through.

  Redis      {redis listener} -> {redis backends}
  memcached  {memcached listener} -> {memcached backends}, replicated over two zones
  admin      http://{admin listener}
  etcd       {etcd listener}
  files      {dir}

In another terminal, store a key and read it back:

    redis-cli {redis flags} set greeting hello
    redis-cli {redis flags} get greeting
    printf 'set greeting 0 0 5\r\nhello\r\nget greeting\r\nquit\r\n' | curl -s telnet://{memcached}

Put it under load:

    redis-benchmark {redis flags} -t set,get -n 100000 -r 10000 -q

Make one key go viral, and watch the servers even out:

{viral}
    curl -s http://{admin}/v1/hotkeys

Kill a zone of memcached servers, and watch the hit ratio stay flat while it heals:

{zone}

Add one more Redis server ({spare}), even while that runs:

    '{program}' plan '{dir}/{grown file}' --etcd {etcd}
    etcdctl --endpoints {etcd} put {routing key} < '{dir}/{grown file}'

See the routing revision, and each server's share of the requests:

    '{program}' status --etcd {etcd}
    curl -s http://{admin}/v1/status
    curl -s http://{admin}/metrics | grep ^cacheproxy_server_requests_total

Ctrl-C stops everything and removes the files.

`

// dialAddress returns the IP address and port that lead to a listener from here.
func dialAddress(listener string) string {
	addr, err := net.ResolveTCPAddr("tcp", listener)
	if err != nil {
		return listener
	}
	if addr.IP == nil || addr.IP.IsUnspecified() {
		addr.IP = net.IPv4(127, 0, 0, 1)
	}
	return addr.String()
}

func (d *demo) printInstructions(program string) {
	redis, admin := dialAddress(d.Redis), dialAddress(d.Admin)
	host, port, _ := net.SplitHostPort(redis)
	redisFlags := "-p " + port
	if host != "127.0.0.1" {
		redisFlags = "-h " + host + " " + redisFlags
	}
	viral := fmt.Sprintf("    '%s' demo viral --redis %s --admin %s", program, redis, admin)
	if checkLoopback(redis, admin) != nil {
		viral = "  (demo viral needs --redis and --admin on loopback, so read one key with redis-benchmark instead)"
	}
	zone := fmt.Sprintf("    '%s' demo zone --etcd %s", program, dialAddress(d.Etcd))
	if checkLoopback(dialAddress(d.Etcd), dialAddress(d.Memcached)) != nil {
		zone = "  (demo zone needs --etcd and --memcached on loopback)"
	}
	fmt.Fprint(d.out, strings.NewReplacer(
		"{redis listener}", d.Redis, "{memcached listener}", d.Memcached, "{admin listener}", d.Admin, "{etcd listener}", d.Etcd,
		"{memcached}", dialAddress(d.Memcached), "{admin}", admin, "{etcd}", dialAddress(d.Etcd), "{viral}", viral, "{zone}", zone,
		"{redis backends}", strings.Join(d.redis[:redisServers-1], ", "),
		"{memcached backends}", strings.Join(d.memcached, ", "),
		"{spare}", d.redis[redisServers-1], "{redis flags}", redisFlags,
		"{program}", program, "{dir}", d.dir, "{grown file}", grownFile, "{routing key}", routingKey,
	).Replace(instructions))
}
