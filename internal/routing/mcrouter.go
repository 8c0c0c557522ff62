package routing

import (
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

const maxRoutingPrefixes = 64

// adoptMcrouter checks the settings that go with mcrouter's placements, and adds them to a scheme.
func (spec poolSpec) adoptMcrouter(scheme *placement.Scheme, at yamlfile.Position) error {
	switch salt := at.Key("salt"); {
	case !spec.Placement.FromMcrouter() && salt.Present():
		return salt.Errorf("only ch3 and crc32 take a salt, and the placement is %s", spec.Placement)
	case !spec.Placement.FromMcrouter():
		return nil
	case spec.Protocol != protocol.Memcached:
		return at.Key("placement").Errorf("%s is mcrouter's, and so for memcached pools", spec.Placement)
	case scheme.Tag != "":
		return at.Key("hash_tag").Errorf("%s has no hash tags; keys that agree up to %s share a server", spec.Placement, placement.HashStop)
	case len(spec.Salt) > placement.MaxSalt:
		return salt.Errorf("must have at most %d bytes", placement.MaxSalt)
	}
	for i, server := range spec.Servers {
		if server.Weight != 1 {
			return at.Key("servers").Index(i).Key("weight").Errorf("%s takes no weight; ch3 has mcrouter's own, as ch3_weight", spec.Placement)
		}
	}
	scheme.Tag, scheme.Salt = placement.HashStop, spec.Salt
	return nil
}

func setCh3Weights(servers []placement.Server, algorithm placement.Algorithm, specs []serverSpec, list yamlfile.Position) error {
	for i, spec := range specs {
		if spec.Ch3Weight == nil {
			continue
		}
		at := list.Index(i).Key("ch3_weight")
		weight, err := strconv.ParseFloat(*spec.Ch3Weight, 64)
		if inRange := weight >= 0 && weight <= 1; err != nil || !inRange {
			return at.Errorf("must be a number from 0 to 1, not %.32q", *spec.Ch3Weight)
		} else if algorithm != placement.Ch3 {
			return at.Errorf("needs placement: ch3, and the placement is %s", algorithm)
		}
		servers[i].Refuses = placement.Refusal(weight)
	}
	return nil
}

// setRoutingPrefixes checks the prefixes that are taken off keys.
func (p *Pool) setRoutingPrefixes(spec poolSpec, pool yamlfile.Position) error {
	switch at := pool.Key("routing_prefixes"); {
	case len(spec.RoutingPrefixes) == 0:
		return nil
	case p.Protocol != protocol.Memcached:
		return at.Errorf("are mcrouter's, and so for memcached pools")
	case len(spec.RoutingPrefixes) > maxRoutingPrefixes:
		return at.Errorf("there can be at most %d, not %d", maxRoutingPrefixes, len(spec.RoutingPrefixes))
	case spec.Mirror != nil:
		return at.Errorf("cannot be combined with mirror, which would get keys with their prefixes on; remove them if no client sends any")
	}
	p.RoutingPrefixes = map[string]bool{}
	for i, text := range spec.RoutingPrefixes {
		if prefix, rest := placement.CutRoutingPrefix([]byte(text)); prefix == nil || len(rest) > 0 {
			return pool.Key("routing_prefixes").Index(i).Errorf("must be of the form /region/cluster/, not %.64q", text)
		}
		p.RoutingPrefixes[text] = true
	}
	return nil
}

// Unprefixed returns a key without its routing prefix, if the pool takes that off.
func (p *Pool) Unprefixed(key []byte) []byte {
	if prefix, rest := placement.CutRoutingPrefix(key); prefix != nil && p.RoutingPrefixes[string(prefix)] {
		return rest
	}
	return key
}
