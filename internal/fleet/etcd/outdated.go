package etcd

import (
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// demoteOutdated sends every candidate of an earlier release behind this one, so that
// none of them leads while this proxy runs. None stands unless it can read the plan.
func (s *session) demoteOutdated(p *plan.Plan) error {
	if p.MinLevel >= plan.Level {
		return nil
	}
	// The range has the candidates and the members, and nothing else.
	stored, _, err := s.read(s.ctx, s.keys.election, clientv3.WithRange(clientv3.GetPrefixRangeEnd(s.keys.members)))
	if err != nil {
		return err
	}
	own := stored[s.electionKey()].GetCreateRevision()
	for key, kv := range stored {
		if key >= s.keys.members || kv.CreateRevision >= own {
			continue
		}
		if record := stored[s.keys.members+string(kv.Value)]; record == nil || decodeMember(key, record).Outdated() {
			if _, err := s.write(nil, clientv3.OpDelete(key)); err != nil {
				return err
			}
		}
	}
	return nil
}
