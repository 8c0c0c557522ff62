// Package memcachecmd serves memcached's special commands, and checks logins and
// permissions.
package memcachecmd

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/verb"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// Handle serves a request that the table marks as special.
func Handle(s Session, req *protocol.Request) command.Outcome {
	switch req.Command.Verb {
	case verb.Stats:
		return s.Alone(req, func(t *command.Task, req *protocol.Request) stage.Result { return stats(s, t, req) })
	case verb.Flush:
		return s.Alone(req, func(t *command.Task, req *protocol.Request) stage.Result { return flush(s, t, req) })
	case verb.Meta:
		if memcache.IsMetaStore(req) {
			return s.Forward(req, s.ItemLimits().guard(s.Routes()))
		}
		return s.Forward(req, echoKey(protocol.CloneWords(req.Args)))
	case verb.Mechanisms, verb.Auth: // the listener has no users
		return s.Answer(stage.Result{Reply: []byte(memcache.NoSASL)})
	}
	return command.Pass
}

func flush(s command.PoolSession, t *command.Task, req *protocol.Request) stage.Result {
	if memcache.Delays(req) && s.Routes().Replicated() {
		return command.Refused(s, req, "a replicated pool takes no delay, since its servers would not flush at the same moment")
	}
	return command.Flush(s, t, req, emptyWrite)
}

func emptyWrite(key []byte) []byte {
	if !memcache.IsNameable(key) {
		return nil
	}
	return memcache.AppendMetaLine(nil, "md", key, " C18446744073709551615")
}

// echoKey serves an mg whose flag k the codec kept from the backend.
func echoKey(words [][]byte) command.Via {
	return func(op *stage.Op, next stage.Handler, done stage.Done) {
		next.Handle(op, func(result stage.Result) {
			if command.Succeeded(result) {
				result.Reply = memcache.WithKeyFlag(result.Reply, words)
			}
			done(result)
		})
	}
}

// stats merges the statistics of the servers that answer.
func stats(s command.Session, t *command.Task, req *protocol.Request) stage.Result {
	group := ""
	if len(req.Args) > 1 {
		group = string(req.Args[1])
	}
	routes := s.Routes()
	servers := routes.Stores()
	results := t.All(len(servers), func(i int, done stage.Done) {
		routes.Server(servers[i]).Send(s.Client(), req.Wire, protocol.Statistics, done)
	})
	sheet, answering, reserved := statSheet{values: map[string]string{}}, 0, 0
	for i, result := range results {
		if command.Succeeded(result) {
			sheet.merge(group, string(result.Reply))
			answering++
			reserved += len(routes.PermanentKeys(servers[i].ID()))
		}
	}
	if answering == 0 {
		return results[0]
	}
	if group == "" {
		sheet.describeProxy(len(servers), answering)
		sheet.leaveOut(uint64(reserved))
	}
	return command.Reply(sheet.reply())
}

// statSheet keeps statistics in the order first seen.
type statSheet struct {
	names  []string
	values map[string]string
}

func (s *statSheet) set(name, value string) {
	if _, known := s.values[name]; !known {
		s.names = append(s.names, name)
	}
	s.values[name] = value
}

func (s *statSheet) merge(group, reply string) {
	for line := range strings.SplitSeq(reply, "\r\n") {
		line, isStat := strings.CutPrefix(line, "STAT ")
		if !isStat {
			continue
		}
		name, value, _ := strings.Cut(line, " ")
		if earlier, known := s.values[name]; known {
			value = mergeStat(group, name, earlier, value)
		}
		s.set(name, value)
	}
}

// mergeStat adds up amounts, takes the greater of two levels, and otherwise keeps
// the first server's value.
func mergeStat(group, name, first, second string) string {
	a, errA := strconv.ParseUint(first, 10, 64)
	b, errB := strconv.ParseUint(second, 10, 64)
	switch {
	case strings.HasPrefix(name, "rusage_"):
		x, _ := strconv.ParseFloat(first, 64)
		y, _ := strconv.ParseFloat(second, 64)
		return strconv.FormatFloat(x+y, 'f', 6, 64)
	case errA != nil || errB != nil || group == "settings" && name != "maxbytes":
		return first
	}
	switch name[strings.LastIndexByte(name, ':')+1:] {
	case "pointer_size", "accepting_conns", "hash_power_level", "hash_is_expanding", "slab_reassign_running", "lru_crawler_running",
		"chunk_size", "chunks_per_page", "active_slabs", "age", "age_hot", "age_warm", "evicted_time":
		return strconv.FormatUint(max(a, b), 10)
	}
	return strconv.FormatUint(a+b, 10)
}

func (s *statSheet) describeProxy(servers, answering int) {
	s.set("pid", strconv.Itoa(os.Getpid()))
	s.set("uptime", strconv.Itoa(int(netloop.Clock().Seconds())))
	s.set("time", strconv.FormatInt(time.Now().Unix(), 10))
	s.set("version", memcache.Version)
	s.set("servers", strconv.Itoa(servers))
	s.set("servers_answering", strconv.Itoa(answering))
}

func (s *statSheet) leaveOut(items uint64) {
	if stored, err := strconv.ParseUint(s.values["curr_items"], 10, 64); err == nil {
		s.set("curr_items", strconv.FormatUint(stored-min(stored, items), 10))
	}
}

func (s *statSheet) reply() (reply []byte) {
	for _, name := range s.names {
		reply = fmt.Appendf(reply, "STAT %s %s\r\n", name, s.values[name])
	}
	return append(reply, "END\r\n"...)
}
