package routing

import (
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const (
	maxPools      = 1024
	maxNameLength = 255
)

type documentSpec struct {
	Pools map[string]poolSpec `yaml:"pools" required:"true"`
}

type poolSpec struct {
	Protocol        protocol.Name       `yaml:"protocol" required:"true" oneof:"redis memcached"`
	Placement       placement.Algorithm `yaml:"placement" default:"ring" oneof:"ring slots rendezvous jump ketama modula ch3 crc32"`
	Hash            string              `yaml:"hash" default:"fnv1a_64" oneof:"one_at_a_time md5 crc16 crc32 crc32a fnv1_64 fnv1a_64 fnv1_32 fnv1a_32 hsieh murmur jenkins"`
	HashTag         *string             `yaml:"hash_tag"`
	Salt            string              `yaml:"salt"`
	Timeout         time.Duration       `yaml:"timeout" default:"1s" min:"1ms" max:"24h"`
	Servers         []serverSpec        `yaml:"servers"`
	Discovery       *Discovery          `yaml:"discovery"`
	Databases       int                 `yaml:"databases" default:"1" min:"1" max:"256"`
	Cluster         []string            `yaml:"cluster"`
	Sentinel        []string            `yaml:"sentinel"`
	ReplicaReads    *ReplicaReads       `yaml:"replica_reads"`
	Replication     *replicationSpec    `yaml:"replication"`
	Mirror          *mirrorSpec         `yaml:"mirror"`
	Prefixes        map[string]string   `yaml:"prefixes"`
	RoutingPrefixes []string            `yaml:"routing_prefixes"`
	HotKeys         HotKeys             `yaml:"hot_keys"`
	NearCache       *NearCache          `yaml:"near_cache"`
	Stampede        stampedeSpec        `yaml:"stampede"`
	Namespaces      []Namespace         `yaml:"namespaces"`
	SplitCounters   *Counters           `yaml:"split_counters"`
	Failover        *failoverSpec       `yaml:"failover"`
	OnReadError     OnReadError         `yaml:"on_read_error" default:"error" oneof:"error miss"`
	Reshard         ReshardMode         `yaml:"reshard" oneof:"move swap"`
	Strays          Strays              `yaml:"strays" oneof:"refuse delete"`
	WhenFull        WhenFull            `yaml:"when_full" default:"refuse" oneof:"refuse evict"`
	ReshardRate     int                 `yaml:"reshard_rate" default:"20000" min:"1" max:"10000000"`
	SentinelAccess  *accessSpec         `yaml:"sentinel_access"`
	accessSpec

	undiscovered bool
}

type serverSpec struct {
	Name      string   `yaml:"name"`
	Address   string   `yaml:"address"`
	Weight    int      `yaml:"weight" default:"1" min:"1" max:"1000000"`
	Ch3Weight *string  `yaml:"ch3_weight"`
	Zone      string   `yaml:"zone"`
	Slots     *string  `yaml:"slots"`
	Replicas  []string `yaml:"replicas"`
}

// Parse validates a routing document, in YAML or JSON, and builds its table.
// The same document always gives the same table, or the same error.
func Parse(document []byte) (*Table, error) {
	spec, root, err := decodeDocument(document)
	if err != nil {
		return nil, err
	}
	return newTable(spec, root)
}

func newTable(spec documentSpec, root yamlfile.Position) (*Table, error) {
	at := root.Key("pools")
	if n := len(spec.Pools); n == 0 || n > maxPools {
		return nil, at.Errorf("there must be 1 to %d pools, not %d", maxPools, n)
	}
	table := new(Table)
	for i, name := range slices.Sorted(maps.Keys(spec.Pools)) {
		pool, err := newPool(name, spec.Pools[name], at.Key(name))
		if err != nil {
			return nil, err
		}
		pool.Index = i
		table.Pools = append(table.Pools, pool)
	}
	for _, pool := range table.Pools {
		if err := table.linkPrefixes(pool, spec.Pools[pool.Name].Prefixes, at.Key(pool.Name).Key("prefixes")); err != nil {
			return nil, err
		}
		if err := table.linkFailover(pool, spec.Pools[pool.Name].Failover, at.Key(pool.Name).Key("failover")); err != nil {
			return nil, err
		}
	}
	for _, pool := range table.Pools {
		if err := table.linkMirror(pool, spec.Pools[pool.Name].Mirror, at.Key(pool.Name).Key("mirror")); err != nil {
			return nil, err
		}
	}
	if err := table.linkNamespaces(spec.Pools, at); err != nil {
		return nil, err
	}
	if err := table.checkReplication(at); err != nil {
		return nil, err
	}
	if err := table.addDatabases(at); err != nil {
		return nil, err
	}
	if err := table.checkSharedNamespaces(at); err != nil {
		return nil, err
	}
	if err := table.checkCounters(at); err != nil {
		return nil, err
	}
	return table, nil
}

func newPool(name string, spec poolSpec, at yamlfile.Position) (*Pool, error) {
	if err := checkName(name, at); err != nil {
		return nil, err
	}
	if err := spec.completeManaged(at); err != nil {
		return nil, err
	}
	if hash := at.Key("hash"); hash.Present() && !spec.Placement.FromTwemproxy() {
		return nil, hash.Errorf("only ketama and modula take a hash, and the placement is %s", spec.Placement)
	}
	pool := &Pool{Name: name, Protocol: spec.Protocol, Timeout: spec.Timeout, OnReadError: spec.OnReadError}
	pool.Cluster, pool.Sentinel, pool.Databases = spec.Cluster, spec.Sentinel, spec.Databases
	pool.Discovery, pool.undiscovered = spec.Discovery, spec.undiscovered
	pool.Counters = spec.SplitCounters
	pool.noteAdditions(at)
	pool.Reshard = Reshard{Mode: spec.Reshard, Strays: spec.Strays, WhenFull: spec.WhenFull, Rate: spec.ReshardRate}
	scheme := placement.Scheme{Algorithm: spec.Placement, Hash: spec.Hash}
	switch {
	case spec.HashTag != nil:
		scheme.Tag = placement.Tag(*spec.HashTag)
	case spec.Protocol == protocol.Redis && !spec.Placement.FromTwemproxy():
		scheme.Tag = "{}"
	}
	if tag := scheme.Tag; tag != "" && (len(tag) != 2 || tag[0] >= utf8.RuneSelf) {
		return nil, at.Key("hash_tag").Errorf(`must be two ASCII characters, such as "{}", or "" for none`)
	}
	if err := spec.adoptMcrouter(&scheme, at); err != nil {
		return nil, err
	}
	var err error
	if pool.Servers, err = newServers(spec, at.Key("servers")); err != nil {
		return nil, err
	}
	if pool.Access, err = spec.access(spec.Protocol, pool.Servers, at); err != nil {
		return nil, err
	}
	if err := pool.setPlacement(scheme, spec.Servers, at.Key("servers")); err != nil {
		return nil, err
	}
	if err := pool.setRoutingPrefixes(spec, at); err != nil {
		return nil, err
	}
	if err := pool.setReplication(spec, at); err != nil {
		return nil, err
	}
	if err := pool.setSentinelAccess(spec.SentinelAccess, at.Key("sentinel_access")); err != nil {
		return nil, err
	}
	if err := pool.setReplicas(spec, at); err != nil {
		return nil, err
	}
	return pool, pool.setHotKeyPolicy(spec, at)
}

func newServers(pool poolSpec, list yamlfile.Position) ([]Server, error) {
	if !list.Present() && len(pool.Cluster) == 0 && pool.Discovery == nil {
		return nil, list.Errorf("a value is required")
	}
	if n := len(pool.Servers); n == 0 || n > placement.MaxServers {
		return nil, list.Errorf("there must be 1 to %d servers, not %d", placement.MaxServers, n)
	}
	servers := make([]Server, len(pool.Servers))
	names, addresses := make(map[string]bool), make(map[string]bool)
	for i, spec := range pool.Servers {
		at := list.Index(i)
		if spec.Address == "" && !at.Key("address").Present() {
			return nil, at.Key("address").Errorf("a value is required")
		}
		if err := CheckDialAddress(spec.Address); err != nil && len(pool.Sentinel) == 0 {
			return nil, at.Key("address").Errorf("%v", err)
		}
		if spec.Name == "" {
			spec.Name = spec.Address
		}
		if err := checkName(spec.Name, at.Key("name")); err != nil {
			return nil, err
		}
		switch {
		case addresses[spec.Address]:
			return nil, at.Key("address").Errorf("duplicate address %q; to give a server more keys, raise its weight", spec.Address)
		case names[spec.Name]:
			return nil, at.Key("name").Errorf("duplicate server name %q", spec.Name)
		case spec.Slots != nil && pool.Placement != placement.Slots:
			return nil, at.Key("slots").Errorf("needs placement: slots, and the placement is %s", pool.Placement)
		}
		names[spec.Name], addresses[spec.Address] = true, true
		servers[i] = Server{Name: spec.Name, Address: spec.Address, Weight: spec.Weight}
	}
	return servers, nil
}

// peerOf finds a pool that another sends keys to. A misspelt name may also have
// meant one of the keywords.
func (t *Table) peerOf(pool *Pool, name string, at yamlfile.Position, keywords ...string) (*Pool, error) {
	switch peer := t.Pool(name); {
	case peer == nil:
		return nil, at.Errorf("there is no pool %.64q; the nearest choice is %q", name, yamlfile.Nearest(name, append(t.Names(), keywords...)))
	case peer.Protocol != pool.Protocol:
		return nil, at.Errorf("pool %q speaks %s, not %s", peer.Name, peer.Protocol, pool.Protocol)
	default:
		return peer, nil
	}
}

func parsePercent(text string) (percent float64, ok bool) {
	number, isPercent := strings.CutSuffix(strings.TrimSpace(text), "%")
	percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	return percent, isPercent && err == nil
}

// parseShare reads a percentage that is some or all of a whole.
func parseShare(text string, at yamlfile.Position) (percent float64, err error) {
	if percent, ok := parsePercent(text); ok && percent > 0 && percent <= 100 {
		return percent, nil
	}
	return 0, at.Errorf("must be a percentage above 0 and up to 100, such as 50%%, not %.32q", text)
}

// checkName keeps names fit for logs, metric labels and terminals.
func checkName(name string, at yamlfile.Position) error {
	if name == "" || len(name) > maxNameLength || !printable(name) || name != strings.TrimSpace(name) {
		return at.Errorf("a name must be 1 to %d bytes of printable text, with no space at either end", maxNameLength)
	}
	return nil
}

func printable(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return !unicode.IsPrint(r) })
}

// Schema describes the routing document to editors.
func Schema() *yamlfile.Schema { return yamlfile.SchemaOf[documentSpec]("cacheproxy routing document") }
