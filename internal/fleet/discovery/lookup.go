package discovery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

const (
	// lookupTimeout is for a whole answer, with the addresses of its targets.
	lookupTimeout   = 10 * time.Second
	parallelLookups = 16
)

// An answer lists a pool's servers, sorted, so that the order of records means nothing.
type answer []record

// A record is one server. Its host is an SRV target, or empty if it has only an address.
type record struct {
	host    string
	address netip.AddrPort
}

// lookUp returns a whole answer with at least one server, or an error.
func lookUp(ctx context.Context, source routing.Discovery) (found answer, err error) {
	ctx, cancel := context.WithTimeout(ctx, lookupTimeout)
	defer cancel()
	// Go's resolver asks again over TCP when an answer is truncated.
	resolver, name := &net.Resolver{PreferGo: true, StrictErrors: true}, cmp.Or(source.SRV, source.Name)
	if source.Resolver != "" {
		name = strings.TrimSuffix(name, ".") + "." // the system's search list is not this resolver's
		resolver.Dial = func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, source.Resolver)
		}
	}
	if source.SRV != "" {
		found, err = lookUpSRV(ctx, resolver, name)
	} else {
		var ips []netip.Addr
		ips, err = lookUpHost(ctx, resolver, name)
		for _, ip := range ips {
			found = append(found, record{address: netip.AddrPortFrom(ip, uint16(source.Port))})
		}
	}
	if err != nil {
		return nil, err
	}
	// A shorter name comes first, so that cache-2 is before cache-10.
	slices.SortFunc(found, func(a, b record) int {
		return cmp.Or(cmp.Compare(len(a.host), len(b.host)), cmp.Compare(a.host, b.host), a.address.Compare(b.address))
	})
	found = slices.Compact(found)
	return found, checkCount(name, len(found))
}

func checkCount(name string, servers int) error {
	if servers == 0 || servers > routing.MaxDiscovered {
		return fmt.Errorf("%s lists %d servers, and a pool takes 1 to %d", name, servers, routing.MaxDiscovered)
	}
	return nil
}

// lookUpSRV ignores weights, which Kubernetes changes with the number of pods.
func lookUpSRV(ctx context.Context, resolver *net.Resolver, name string) (answer, error) {
	_, records, err := resolver.LookupSRV(ctx, "", "", name)
	if err != nil { // also when only some targets are not host names
		return nil, explain(name, err)
	}
	var targets []*net.SRV
	for _, srv := range records { // sorted by priority
		if srv.Priority == records[0].Priority && srv.Target != "." {
			targets = append(targets, srv)
		}
	}
	if err := checkCount(name, len(targets)); err != nil {
		return nil, err
	}
	found := make(answer, len(targets))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallelLookups)
	for i, srv := range targets {
		group.Go(func() error {
			ips, err := lookUpHost(ctx, resolver, srv.Target)
			if err == nil {
				host := strings.ToLower(strings.TrimSuffix(srv.Target, "."))
				found[i] = record{host, netip.AddrPortFrom(slices.MinFunc(ips, netip.Addr.Compare), srv.Port)}
			}
			return err
		})
	}
	return found, group.Wait()
}

// lookUpHost takes one family, or a pod with an address in both would be two servers.
func lookUpHost(ctx context.Context, resolver *net.Resolver, name string) ([]netip.Addr, error) {
	ips, err := resolver.LookupNetIP(ctx, "ip4", name)
	if failure, ok := errors.AsType[*net.DNSError](err); ok && failure.IsNotFound {
		ips, err = resolver.LookupNetIP(ctx, "ip6", name)
	}
	if err != nil {
		return nil, explain(name, err)
	}
	for i := range ips {
		if ips[i] = ips[i].Unmap(); ips[i].IsUnspecified() || ips[i].IsMulticast() {
			return nil, fmt.Errorf("%s has the address %s, which is no server's", name, ips[i])
		}
	}
	return ips, nil
}

// explain leaves out the system's resolver, which the library names even when another
// was asked, and the local port, which would make each failure look new.
func explain(name string, err error) error {
	cause := err.Error()
	if failure, ok := errors.AsType[*net.DNSError](err); ok {
		if cause = failure.Err; failure.IsNotFound {
			cause = "no such record"
		}
	}
	return fmt.Errorf("looking up %s: %s", name, strings.TrimSpace(cause[strings.LastIndex(cause, ":")+1:]))
}
