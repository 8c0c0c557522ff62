package etcd

import (
	"context"
	"fmt"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// stand takes this member's part in the election for the rest of the session.
func (s *session) stand() error {
	if s.standby {
		return s.standBy()
	}
	return s.campaign(s.ctx)
}

// standBy campaigns only while no proxy does. Standbys wait in a line of their own,
// so only the first watches the election, and a proxy that comes has one to displace.
func (s *session) standBy() error {
	holder, err := concurrency.NewSession(s.client, concurrency.WithLease(s.leaseID), concurrency.WithContext(s.ctx))
	if err == nil {
		err = s.awaitTurn(s.ctx, s.keys.standby)
	}
	if err == nil {
		line := concurrency.NewElection(holder, strings.TrimSuffix(s.keys.standby, "/"))
		err = withLeader(s.ctx, func(ctx context.Context) error { return line.Campaign(ctx, s.State().ID) })
	}
	if err != nil {
		return fmt.Errorf("waiting among the standbys: %w", err)
	}
	candidates := &watchCache{session: s, from: s.keys.election, end: clientv3.GetPrefixRangeEnd(s.keys.election), stopWatch: func() {}}
	if err := candidates.load(); err != nil {
		return err
	}
	for {
		if err := s.awaitProxy(s.ctx, candidates, false); err != nil {
			return err
		}
		term, endTerm := context.WithCancel(s.ctx)
		ended := make(chan struct{})
		go func() {
			defer close(ended)
			if err := s.campaign(term); term.Err() == nil {
				s.end(err)
			}
		}()
		err := s.awaitProxy(term, candidates, true)
		endTerm()
		if <-ended; err != nil {
			return err
		}
		s.Log.Info("leaving the leadership to a proxy")
	}
}

// awaitProxy waits until a proxy that can lead is a candidate, or until none is.
// Waiting for none, it gives up any place that this member has.
func (s *session) awaitProxy(ctx context.Context, candidates *watchCache, want bool) error {
	verify := time.NewTicker(verifyInterval)
	defer verify.Stop()
	for proxy := ""; ; {
		var err error
		if candidates.stored[proxy] == nil {
			if proxy, err = s.findProxy(candidates); err != nil {
				return err
			}
		}
		if (proxy != "") == want {
			return nil
		}
		if !want && candidates.stored[s.electionKey()] != nil {
			if _, err := s.write(nil, clientv3.OpDelete(s.electionKey())); err != nil {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case response, open := <-candidates.changes:
			candidates.apply(response, open)
		case <-verify.C:
			if err := candidates.verify(); err != nil {
				return err
			}
		}
	}
}

// findProxy returns the key of another candidate, or "". One of an earlier release does not count.
func (s *session) findProxy(candidates *watchCache) (string, error) {
	for key, kv := range candidates.stored {
		if key == s.electionKey() {
			continue
		}
		record := s.keys.members + string(kv.Value)
		stored, _, err := s.read(s.ctx, record)
		if err != nil || stored[record] != nil && decodeMember(record, stored[record]).Level >= plan.Level {
			return key, err
		}
	}
	return "", nil
}

// resign gives up this member's places, so that another may lead.
func (s *session) resign() error {
	ops := []clientv3.Op{clientv3.OpDelete(s.electionKey())}
	if s.standby {
		ops = append(ops, clientv3.OpDelete(fmt.Sprintf("%s%x", s.keys.standby, s.leaseID)))
	}
	_, err := s.write(nil, ops...)
	return err
}
