package simulation

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	storage "github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// A placeholder is the empty item that a memcached move puts on a key's new server, or a
// fill on a follower.
// It expires by the modelled clock, so its date is translated on the way.
type placeholder struct {
	server  *server
	key     string
	expires time.Duration
}

var (
	placeholderDate = regexp.MustCompile(`(?m)^(mg \w+ c u N|ms \w+ 0 ME F\d+ T)(\d+)`)
	placeholderSent = regexp.MustCompile(`(?m)^(m[gs] (\w+) (?:c u N|0 ME F\d+ T))(\d+)(ns)?`)
)

// claims spares most requests the search for a placeholder.
func claims(wire []byte) bool {
	return bytes.Contains(wire, []byte(" c u N")) || bytes.Contains(wire, []byte(" 0 ME F"))
}

// datePlaceholders gives those in a request that is sent now their latest expiry.
func (w *world) datePlaceholders(wire []byte) []byte {
	if !claims(wire) {
		return wire
	}
	return placeholderDate.ReplaceAllFunc(wire, func(request []byte) []byte {
		parts := placeholderDate.FindSubmatch(request)
		if must(strconv.Atoi(string(parts[2]))) <= memcache.MaxRelativeExptime {
			return request
		}
		return fmt.Appendf(nil, "%s%dns", parts[1], w.now+plan.PlaceholderLife)
	})
}

// arrive returns a request as the real server must get it.
func (w *world) arrive(s *server, wire []byte) []byte {
	w.expirePlaceholders()
	if !claims(wire) {
		return wire
	}
	return placeholderSent.ReplaceAllFunc(wire, func(request []byte) []byte {
		parts := placeholderSent.FindSubmatch(request)
		number := must(strconv.Atoi(string(parts[3])))
		p := placeholder{s, string(parts[2]), time.Duration(number)}
		if parts[4] == nil {
			p.expires = w.now + time.Duration(number)*time.Second
		}
		if p.expires <= w.now {
			w.seen["placeholder dead on arrival"]++
			return fmt.Appendf(nil, "%s-1", parts[1])
		}
		if !w.stores(s, p.key) {
			w.placeholders = slices.DeleteFunc(w.placeholders, func(old placeholder) bool { return old.server == s && old.key == p.key })
			w.placeholders = append(w.placeholders, p)
		}
		return fmt.Appendf(nil, "%s3600", parts[1])
	})
}

func (w *world) expirePlaceholders() {
	w.placeholders = slices.DeleteFunc(w.placeholders, func(p placeholder) bool {
		if p.expires <= w.now && p.isThere() {
			p.server.do("md "+p.key+"\r\n", protocol.Meta)
		}
		return p.expires <= w.now
	})
}

func (p placeholder) isThere() bool {
	reply := string(p.server.do("mg "+p.key+" f u\r\n", protocol.Meta))
	return strings.HasSuffix(reply, " Z\r\n") || reply == fmt.Sprintf("HD f%d\r\n", uint32(storage.PlaceholderFlags))
}

// noteFailedFill stands for memcachemove.FillFailures, and never has the edit rejected.
func (p *proxy) noteFailedFill(error) {
	p.world.seen["failed fill"]++
	p.failedUntil = p.world.now + plan.PlaceholderLife
}

func (p *proxy) fillFailure() (failure plan.FillFailure) {
	if p.world.now < p.failedUntil {
		failure.Cause = "a fill failed"
	}
	return failure
}
