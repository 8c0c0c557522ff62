package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// How the command line, or one proxy, reads the admin ports of a fleet.

const (
	// MaxFetches bounds the requests that one reader has open.
	MaxFetches   = 128
	fetchTimeout = 3 * time.Second
	maxFetchSize = 64 << 20
	// gatherTimeout bounds a round over the whole fleet, however many do not answer.
	gatherTimeout = 20 * time.Second
	maxTopSize    = 4 << 20
)

var client = &http.Client{
	Timeout:       fetchTimeout,
	Transport:     &http.Transport{DisableKeepAlives: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

var (
	// ErrOtherLoopback is for a member that cannot be reached from this host.
	ErrOtherLoopback = errors.New("its admin port is on another host's loopback")
	errWrongLogin    = errors.New("its admin port refuses this admin_login")
)

// AddressOf returns the address of a member's admin port as seen from this host. Containers
// and cloned machines share host names, so if it is local, check who answers there.
func AddressOf(member *plan.Member) (address string, local bool, err error) {
	if member.IsLibrary() {
		return "", false, errors.New("it is a library member, which has no admin port")
	}
	host, port, err := net.SplitHostPort(member.Admin)
	if err != nil {
		return "", false, errors.New("its record has no admin address")
	}
	ip, _ := netip.ParseAddr(host) // a name is neither of the cases below
	everywhere, loopback := host == "" || ip.IsUnspecified(), host == "localhost" || ip.IsLoopback()
	own, _ := os.Hostname()
	switch {
	case !everywhere && !loopback:
		return member.Admin, false, nil
	case member.Host != own && loopback:
		return "", false, ErrOtherLoopback
	case member.Host != own:
		return net.JoinHostPort(member.Host, port), false, nil
	case everywhere:
		host = "localhost"
	}
	return net.JoinHostPort(host, port), true, nil
}

// Fetch has read take a page of an admin port. login may be nil.
func Fetch(ctx context.Context, address, path string, login *config.AdminLogin, read func(io.Reader) error) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+path, nil)
	if err != nil {
		return err
	}
	if login != nil {
		request.SetBasicAuth(login.Username, login.Password.Current().Reveal())
	}
	response, err := client.Do(request)
	if err != nil {
		return fmt.Errorf("its admin port does not answer: %w", errors.Unwrap(err))
	}
	defer response.Body.Close()
	switch response.StatusCode {
	case http.StatusOK:
		return read(http.MaxBytesReader(nil, response.Body, maxFetchSize))
	case http.StatusUnauthorized:
		return errWrongLogin
	case http.StatusNotFound:
		return fmt.Errorf("its admin port has no %s; it may run an earlier release", request.URL.Path)
	case http.StatusBadRequest:
		cause, _ := io.ReadAll(io.LimitReader(response.Body, 200))
		return fmt.Errorf("its admin port says: %s", bytes.TrimSpace(cause))
	}
	return fmt.Errorf("%s gave status %d", path, response.StatusCode)
}

// A TopReader asks proxies what is in the cache.
type TopReader struct {
	Pool  string             // empty for all
	Login *config.AdminLogin // may be nil
}

// At asks the proxy at an admin address.
func (r TopReader) At(ctx context.Context, address string) (report top.Report, err error) {
	err = Fetch(ctx, address, "/v1/top?pool="+url.QueryEscape(r.Pool), r.Login, func(body io.Reader) error {
		return json.NewDecoder(io.LimitReader(body, maxTopSize)).Decode(&report)
	})
	return report, err
}

// OfMember asks a member of the fleet.
func (r TopReader) OfMember(ctx context.Context, member *plan.Member) (top.Report, error) {
	address, local, err := AddressOf(member)
	if err != nil {
		return top.Report{}, err
	}
	report, err := r.At(ctx, address)
	switch {
	case err != nil || report.Proxy == member.ID:
		return report, err
	case local:
		return report, ErrOtherLoopback
	}
	return report, errors.New("another proxy answers at its admin address")
}

// GatherTop adds up what ask gets from each member.
func GatherTop(ctx context.Context, members []plan.Member, ask func(context.Context, *plan.Member) (top.Report, error)) top.Report {
	ctx, cancel := context.WithTimeout(ctx, gatherTimeout)
	defer cancel()
	reports := make([]top.Report, len(members))
	var tasks errgroup.Group
	tasks.SetLimit(MaxFetches)
	for i := range members {
		tasks.Go(func() error {
			member := &members[i]
			report, err := ask(ctx, member)
			if err != nil {
				report = top.Report{Silent: []top.Silent{{Proxy: member.ID, Cause: err.Error()}}}
			}
			// Every sidecar's client is on loopback, which would make them all one.
			for j, c := range report.Clients {
				if ip, _ := netip.ParseAddr(c.Address); member.Host != "" && (ip.IsLoopback() || c.Address == top.UnixClient) {
					report.Clients[j].Address += " on " + member.Host
				}
			}
			reports[i] = report
			return nil
		})
	}
	_ = tasks.Wait()
	return top.Merge(reports)
}
