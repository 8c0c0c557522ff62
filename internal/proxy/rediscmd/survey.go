package rediscmd

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// surveyInterval is the least time between two surveys for one listener.
	surveyInterval = time.Second
	// greetingInterval is that time when only HELLO asks, as every new client does.
	greetingInterval = time.Minute
	// surveyTimeout is how long a reply waits for a slow server.
	surveyTimeout = 200 * time.Millisecond

	// oldestRedis is the version to claim before any server has told its own.
	oldestRedis = "7.0.0"
	noEviction  = "noeviction"
)

var wireInfo = command.Array("INFO")

// serverInfo is the one server that the process appears to be.
type serverInfo struct {
	lastID atomic.Int64

	lock    sync.Mutex // also guards each survey
	surveys map[*config.Listener]*survey
}

// A survey asks the servers behind a listener for their INFO.
type survey struct {
	began   time.Duration
	pending int
	heard   map[string]serverFacts // by address, the last word of each server that ever answered
	waiting map[*command.Task]bool // of any loop; only those that came within surveyTimeout
}

// serverFacts describe a server, or several as if they were one.
type serverFacts struct {
	version        string
	evictionPolicy string
	usedMemory     int64
	peakMemory     int64
}

// serverFacts returns what the client's servers say. Unless that must be fresh, what
// they said earlier will do.
func (c *Client) serverFacts(t *command.Task, fresh bool) (facts serverFacts) {
	lock, s, env := &c.shared.server.lock, c.latestSurvey(fresh), c.Routes().Env
	deadline := s.began + surveyTimeout
	t.WaitFor(deadline-env.Now(), func() bool {
		lock.Lock()
		defer lock.Unlock()
		enough := s.pending == 0 || !fresh && len(s.heard) > 0 || env.Now() >= deadline
		if facts = s.sum(); !enough {
			s.waiting[t] = true
		}
		return enough
	})
	return facts
}

// latestSurvey returns the listener's, having begun one if it is time.
func (c *Client) latestSurvey(fresh bool) *survey {
	info, routes := &c.shared.server, c.Routes()
	info.lock.Lock()
	defer info.lock.Unlock()

	var heard map[string]serverFacts
	if last := info.surveys[c.Listener()]; last != nil {
		heard = last.heard
		if age := routes.Env.Now() - last.began; age < surveyInterval || !fresh && len(heard) > 0 && age < greetingInterval {
			return last
		}
	}
	next := &survey{began: routes.Env.Now(), heard: map[string]serverFacts{}, waiting: map[*command.Task]bool{}}
	for _, at := range routes.Places() {
		address := at.Address()
		if facts, ok := heard[address]; ok {
			next.heard[address] = facts
		}
		if server := routes.Server(at); server.Available() {
			next.pending++
			server.Send(stage.Client{}, wireInfo, protocol.Single, func(result stage.Result) { info.record(next, address, result.Reply) })
		}
	}
	if info.surveys == nil {
		info.surveys = map[*config.Listener]*survey{}
	}
	info.surveys[c.Listener()] = next
	return next
}

func (info *serverInfo) record(s *survey, address string, reply resp.Value) {
	fields := reply.Info()
	info.lock.Lock()
	defer info.lock.Unlock()
	known := len(s.heard) > 0
	if version := fields["redis_version"]; version != "" {
		s.heard[address] = serverFacts{strings.Clone(version), strings.Clone(fields["maxmemory_policy"]), fields.Int("used_memory"), fields.Int("used_memory_peak")}
	}
	if s.pending--; s.pending == 0 || !known {
		for t := range s.waiting {
			t.PostWake()
		}
		clear(s.waiting)
	}
}

// sum promises no more than every server gives: it has the oldest version, and a
// policy that evicts if any does.
func (s *survey) sum() (all serverFacts) {
	for _, one := range s.heard {
		if all.version == "" || slices.Compare(versionNumbers(one.version), versionNumbers(all.version)) < 0 {
			all.version = one.version
		}
		if all.evictionPolicy == "" || all.evictionPolicy == noEviction {
			all.evictionPolicy = one.evictionPolicy
		} else if one.evictionPolicy != noEviction {
			all.evictionPolicy = max(all.evictionPolicy, one.evictionPolicy) // whatever the map's order
		}
		all.usedMemory += one.usedMemory
		all.peakMemory += one.peakMemory
	}
	all.version = cmp.Or(all.version, oldestRedis)
	return all
}

func versionNumbers(version string) (numbers []int) {
	for part := range strings.SplitSeq(version, ".") {
		number, _ := strconv.Atoi(part)
		numbers = append(numbers, number)
	}
	return numbers
}
