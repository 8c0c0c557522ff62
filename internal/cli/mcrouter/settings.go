package mcrouter

import (
	"maps"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// settings says what becomes of each key that an object may have. Any other is refused.
type settings struct {
	read    []string
	dropped map[string]string // with what happens instead
	refused map[string]string // with the reason
}

const (
	noDeleteLog = "a delete that fails is an error to the client, and is not logged for replay"
	ownBreaker  = "the proxies' own probes decide when a server has failed"
	noMirror    = "shadows are not converted; remove them, and set mirror on the converted pool"
	sameAddress = "it makes a server's address or security depend on where mcrouter runs; spell those out in servers"
)

var (
	topSettings    = settings{read: []string{"pools", "named_handles", "route", "routes"}}
	aliasSettings  = settings{read: []string{"aliases", "route"}}
	prefixSettings = settings{read: []string{"type", "name", "policies", "wildcard"}}
	hashSettings   = settings{read: []string{"hash_func", "salt", "weights"}}

	poolSettings = settings{
		read: []string{"type", "name", "inherit", "servers", "weights", "protocol", "use_ssl", "security_mech", "enable_compression", "keep_routing_prefix", "server_timeout"},
		dropped: map[string]string{
			"hash":            "mcrouter ignores it too, and takes the hash from the route",
			"connect_timeout": "a connection has 2s to open",
			"region":          "a pool has one timeout, wherever the proxy is",
			"cluster":         "a pool has one timeout, wherever the proxy is",
			"qos":             "packets are not marked",
			"tko_tracker":     ownBreaker,
			"hostnames":       "servers are named by their addresses",
			"failure_domains": "stand-ins are chosen without regard to them",
		},
		refused: map[string]string{
			"port_override_within_dc": sameAddress, "port_override_cross_dc": sameAddress,
			"security_mech_within_dc": sameAddress, "security_mech_cross_dc": sameAddress,
		},
	}

	poolRouteDropped = map[string]string{
		"asynclog": noDeleteLog, "asynclog_name": noDeleteLog,
		"max_outstanding": "a server's queue has the proxy's own bound",
	}
	poolRouteRefused = map[string]string{
		"shadows": noMirror, "shadow_policy": noMirror,
		"rates":        "there are no rate limits",
		"shard_splits": "it renames keys; hot keys are found and copied without it",
		"slow_warmup":  "a server cannot be given a growing share of its reads",
	}

	failoverDropped = map[string]string{
		"failover_errors":      ownBreaker + ", and a request that fails before then is not sent elsewhere",
		"failover_limit":       "diverted requests are not limited; failover.max_out limits the servers that may be out",
		"failover_policy":      "a key has one stand-in, or its own order of replicas",
		"failover_tag":         "requests are not tagged",
		"enable_lease_pairing": "there is no lease-get",
	}
	latestDropped = with(failoverDropped, map[string]string{
		"failover_count":        "a read tries all of a key's replicas",
		"salt":                  "the proxy's zone or the key decides which replica is read",
		"thread_local_failover": "the proxy's zone or the key decides which replica is read",
	})
)

// routeSettings has the routes that can be converted. Each also takes a type and a name.
var routeSettings = map[string]settings{
	"PoolRoute":                {[]string{"pool", "hash"}, poolRouteDropped, poolRouteRefused},
	"HashRoute":                {read: append([]string{"children"}, hashSettings.read...)},
	"AllSyncRoute":             {read: []string{"children"}},
	"AllAsyncRoute":            {read: []string{"children"}},
	"AllFastestRoute":          {read: []string{"children"}},
	"AllInitialRoute":          {read: []string{"children"}},
	"AllMajorityRoute":         {read: []string{"children"}},
	"RandomRoute":              {read: []string{"children"}},
	"LatestRoute":              {read: []string{"children"}, dropped: latestDropped},
	"MissFailoverRoute":        {read: []string{"children"}, dropped: map[string]string{"return_best_on_error": "a miss always wins over a failure"}},
	"FailoverRoute":            {read: []string{"children"}, dropped: failoverDropped},
	"SaltedFailoverRoute":      {[]string{"pool", "hash"}, failoverDropped, poolRouteRefused},
	"FailoverWithExptimeRoute": {read: []string{"normal", "failover", "failover_exptime"}, dropped: failoverDropped},
	"OperationSelectorRoute":   {read: []string{"operation_policies", "default_policy"}},
	"PrefixPolicyRoute":        {read: []string{"operation_policies", "default_policy"}},
	"WarmUpRoute": {read: []string{"cold", "warm"}, dropped: map[string]string{
		"exptime": "reads copy nothing between the two", "enable_metaget": "reads copy nothing between the two",
	}},
}

// refusedRoutes has those of the other routes of which there is more to say.
var refusedRoutes = map[string]string{
	"PrefixSelectorRoute": "mcrouter takes it only as a whole route, written in place",
	"NullRoute":           "requests cannot be thrown away",
	"DevNullRoute":        "requests cannot be thrown away",
	"ErrorRoute":          "a route cannot refuse requests; a listener's users can be limited to some keys, or to reads",
	"MigrateRoute":        "where its keys are depends on the time; let it finish, and put its `to` in its place",
	"L1L2CacheRoute":      "pools have no tiers; put its l2 in its place, and see near_cache",
	"ModifyKeyRoute":      "keys are not rewritten",
	"ModifyExptimeRoute":  "expiry times are not rewritten",
	"BigValueRoute":       "values are not split, and those that it has split could not be read",
	"RateLimitRoute":      "there are no rate limits",
	"ShadowRoute":         noMirror,
}

func with(base, more map[string]string) map[string]string {
	all := maps.Clone(base)
	maps.Copy(all, more)
	return all
}

// vet refuses the keys of an object that are not understood, and notes those that are dropped.
func (c *converter) vet(object *value, what string, s settings, alsoRead ...string) error {
	if err := object.expect(anObject); err != nil {
		return err
	}
	read := slices.Concat(s.read, alsoRead)
	for _, item := range object.list() {
		switch {
		case slices.Contains(read, item.key):
		case s.dropped[item.key] != "":
			c.note(item, "no equivalent; %s", s.dropped[item.key])
		case s.refused[item.key] != "":
			return item.errorf("%s cannot be converted with this key: %s", what, s.refused[item.key])
		default:
			nearest := yamlfile.Nearest(item.key, slices.Concat(read, slices.Sorted(maps.Keys(s.dropped))))
			return item.errorf("%s has a key that the import does not know; the nearest that it does is %q. If mcrouter ignores it, remove it", what, nearest)
		}
	}
	return nil
}
