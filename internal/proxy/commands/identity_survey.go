package commands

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
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// surveyInterval is the least time between two surveys for one listener.
	surveyInterval = time.Second
	// greetingInterval is that time when only HELLO asks, as every new client does.
	greetingInterval = time.Minute
	// surveyPatience is how long a reply waits for a slow server.
	surveyPatience = 200 * time.Millisecond
	surveyPoll     = 2 * time.Millisecond

	// oldestRedis is the version to claim before any server has told its own.
	oldestRedis = "7.0.0"
	noEviction  = "noeviction"
)

var infoRequest = []byte("*1\r\n$4\r\nINFO\r\n")

// serverInfo is the one server that the process appears to be.
type serverInfo struct {
	lastID atomic.Int64

	lock    sync.Mutex
	surveys map[*config.Listener]*survey
}

// A survey asks the servers behind a listener for their INFO.
type survey struct {
	began time.Duration

	lock    sync.Mutex
	pending int
	// heard has, by address, the last word of each server that ever answered.
	heard map[string]serverFacts
}

// serverFacts describe a server, or several as if they were one.
type serverFacts struct {
	version        string
	evictionPolicy string
	usedMemory     int64
	peakMemory     int64
}

// answerFromSurvey answers an idle session from what its servers say. Unless it
// must be fresh, what they said earlier will do.
func (c *Client) answerFromSurvey(fresh bool, reply func(serverFacts) []byte) Outcome {
	answered := c.surveyAnswer(fresh, reply)
	if answered() {
		return Done
	}
	return c.alone(func() { c.Env().After(0, func() { c.pollSurvey(answered) }) })
}

// surveyAnswer returns a function that answers if it can, and reports whether it did.
func (c *Client) surveyAnswer(fresh bool, reply func(serverFacts) []byte) func() bool {
	latest := c.survey(fresh)
	return func() bool {
		facts, known, complete := latest.result()
		if !complete && (fresh || !known) && c.Env().Now() < latest.began+surveyPatience {
			return false
		}
		c.Answer(reply(facts))
		return true
	}
}

// pollSurvey resumes the session once it is answered. The survey may be another
// loop's, which cannot wake this one.
func (c *Client) pollSurvey(answered func() bool) {
	if answered() {
		c.Resume()
	} else {
		c.Env().After(surveyPoll, func() { c.pollSurvey(answered) })
	}
}

// survey returns the listener's latest survey, having begun one if it is time.
func (c *Client) survey(fresh bool) *survey {
	info, env := &c.shared.server, c.Env()
	info.lock.Lock()
	defer info.lock.Unlock()

	var heard map[string]serverFacts
	if last := info.surveys[c.Listener()]; last != nil {
		last.lock.Lock()
		defer last.lock.Unlock()
		heard = last.heard
		if age := env.Now() - last.began; age < surveyInterval || !fresh && len(heard) > 0 && age < greetingInterval {
			return last
		}
	}
	next := &survey{began: env.Now(), heard: map[string]serverFacts{}}
	for _, at := range c.places() {
		address := at.address()
		if facts, ok := heard[address]; ok {
			next.heard[address] = facts
		}
		if server := env.Server(at.pool, at.index); server.Available() {
			next.pending++
			server.Send(stage.Client{}, infoRequest, protocol.Single, func(result stage.Result) { next.record(address, result) })
		}
	}
	if info.surveys == nil {
		info.surveys = map[*config.Listener]*survey{}
	}
	info.surveys[c.Listener()] = next
	return next
}

func (s *survey) record(address string, result stage.Result) {
	facts := parseServerFacts(string(result.Reply))
	s.lock.Lock()
	defer s.lock.Unlock()
	s.pending--
	if facts.version != "" {
		s.heard[address] = facts
	}
}

// result promises no more than every server gives: it has the oldest version,
// and a policy that evicts if any does.
func (s *survey) result() (all serverFacts, known, complete bool) {
	s.lock.Lock()
	defer s.lock.Unlock()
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
	return all, len(s.heard) > 0, s.pending == 0
}

func parseServerFacts(info string) (facts serverFacts) {
	for line := range strings.Lines(info) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(line), ":"); name {
		case "redis_version":
			facts.version = strings.Clone(value)
		case "maxmemory_policy":
			facts.evictionPolicy = strings.Clone(value)
		case "used_memory":
			facts.usedMemory, _ = strconv.ParseInt(value, 10, 64)
		case "used_memory_peak":
			facts.peakMemory, _ = strconv.ParseInt(value, 10, 64)
		}
	}
	return facts
}

func versionNumbers(version string) (numbers []int) {
	for part := range strings.SplitSeq(version, ".") {
		number, _ := strconv.Atoi(part)
		numbers = append(numbers, number)
	}
	return numbers
}
