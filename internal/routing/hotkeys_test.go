package routing

import (
	"strings"
	"testing"
	"time"
)

func parseHotKeyPolicy(settings string) (*Table, error) {
	return Parse([]byte("pools: {main: {protocol: redis, servers: [{address: 'a:1'}], " + settings + "}}"))
}

func TestHotKeyDefaults(t *testing.T) {
	table, err := parseHotKeyPolicy("stampede: {ttl_jitter: 10%}")
	if err != nil {
		t.Fatal(err)
	}
	p := table.Pools[0]
	if h := p.HotKeys; h.Mode != HotKeysDefault || h.MinRate != 1000 || h.CopyTTL != 2*time.Second || p.NearCache != nil || p.Stampede != (Stampede{TTLJitter: 0.1}) {
		t.Errorf("got %+v", p)
	}
}

func TestBadHotKeyPolicyNamesItsCause(t *testing.T) {
	for settings, cause := range map[string]string{
		"hot_keys: {mode: spread}": "detect",
		"hot_keys: {min_rate: 0}":  "min_rate",
		"hot_keys: {pinned: [" + strings.Repeat("k,", maxPinned) + "k]}":     "at most 256 keys",
		"hot_keys: {pinned: [" + strings.Repeat("k", MaxHotKeySize+1) + "]}": "at most 1024 bytes",
		"hot_keys: {mode: off}, near_cache: {ttl: 1s}":                       "copy or detect",
		"stampede: {ttl_jitter: 100%}":                                       "below 100",
		"stampede: {ttl_jitter: NaN%}":                                       "below 100",
	} {
		if _, err := parseHotKeyPolicy(settings); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.60s: got %v, want an error with %q", settings, err, cause)
		}
	}
}
