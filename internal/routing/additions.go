package routing

import (
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const accessKeys = "database auth tls"

// firstKeys has the keys that the first release knows in each section of a pool, and
// firstChoices the values. They never change, so whatever the document gains counts as
// an addition without being listed anywhere.
var (
	firstKeys = map[string]string{
		"": "protocol placement hash hash_tag timeout servers cluster sentinel replica_reads mirror prefixes hot_keys near_cache " +
			"stampede failover on_read_error reshard strays reshard_rate sentinel_access " + accessKeys,
		"servers":         "name address weight slots replicas",
		"replica_reads":   "mode max_lag on_primary_down zones",
		"mirror":          "to share commands",
		"hot_keys":        "mode min_rate copy_ttl pinned",
		"near_cache":      "ttl max_size",
		"stampede":        "lease ttl_jitter",
		"failover":        "to ttl on_lost_track max_out max_keys",
		"sentinel_access": accessKeys,
		"auth":            "username password_file password_env",
		"tls":             "ca_file cert_file key_file server_name",
	}
	firstChoices = map[string]string{
		"protocol":                      "redis memcached",
		"placement":                     "ring slots rendezvous jump ketama modula",
		"hash":                          "one_at_a_time md5 crc16 crc32 crc32a fnv1_64 fnv1a_64 fnv1_32 fnv1a_32 hsieh murmur jenkins",
		"on_read_error":                 "error miss",
		"reshard":                       "move swap",
		"strays":                        "refuse delete",
		"hot_keys.mode":                 "copy detect off",
		"failover.on_lost_track":        "hold flush",
		"mirror.commands":               "all reads writes",
		"replica_reads.mode":            "primary prefer_replica same_zone",
		"replica_reads.on_primary_down": "fail replica",
	}
)

// Additions names the document's settings that the first release cannot read, sorted.
// t may be nil.
func (t *Table) Additions() (names []string) {
	if t != nil {
		for _, pool := range t.Pools {
			names = append(names, pool.additions...)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (p *Pool) noteAdditions(at yamlfile.Position) {
	p.noteSection("", "", at)
	if p.Protocol == protocol.Memcached && at.Key("auth").Present() {
		p.noteAddition("auth for memcached")
	}
}

// noteSection takes the section's own name, and what the names of its keys begin with.
func (p *Pool) noteSection(section, path string, at yamlfile.Position) {
	for _, item := range at.Items() {
		p.noteSection(section, path, item)
	}
	for _, key := range at.Keys() {
		name, value := path+key, at.Key(key)
		switch choice := strings.ToLower(value.Text()); {
		case !hasWord(firstKeys[section], key):
			p.noteAddition(name)
		case firstChoices[name] != "" && choice != "" && !hasWord(firstChoices[name], choice):
			p.noteAddition(name + ": " + choice)
		case firstKeys[key] != "":
			p.noteSection(key, name+".", value)
		}
	}
}

func (p *Pool) noteAddition(name string) {
	if !slices.Contains(p.additions, name) {
		p.additions = append(p.additions, name)
	}
}

func hasWord(list, word string) bool {
	for w := range strings.FieldsSeq(list) {
		if w == word {
			return true
		}
	}
	return false
}
