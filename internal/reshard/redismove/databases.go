package redismove

import (
	"context"
	"slices"
	"strconv"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// Each of a pool's databases on a server is a source, but tracking and INFO are the whole
// server's. So these siblings share one tracking connection and each INFO, and one
// goroutine at a time works on them.

// group finds each source's siblings.
func (a *Attempt) group() {
	index := map[routing.ServerID]int{}
	for _, src := range a.sources {
		i, known := index[src.node.First]
		if !known || src.node.Number == 0 {
			i, a.groups = len(a.groups), append(a.groups, nil)
			index[src.node.First] = i
		}
		a.groups[i] = append(a.groups[i], src)
	}
	for _, siblings := range a.groups {
		for _, src := range siblings {
			src.siblings = siblings
		}
	}
}

// eachServer gives work the first of each group of siblings.
func (a *Attempt) eachServer(ctx context.Context, work func(ctx context.Context, first *source) error) error {
	return each(ctx, a.AtOnce, a.groups, func(ctx context.Context, siblings []*source) error { return work(ctx, siblings[0]) })
}

// inUse follows an INFO, and leaves out the siblings that have nothing to copy and no copy
// to delete. Tracking does not say which database a key is in, so they forget its reports.
func (src *source) inUse() []*source {
	if len(src.siblings) == 1 {
		return src.siblings
	}
	return slices.DeleteFunc(slices.Clone(src.siblings), func(s *source) bool {
		_, hasKeys := s.info["db"+strconv.Itoa(s.node.Database)]
		if hasKeys || s.copiedAny {
			return false
		}
		s.dirty = keyList[struct{}]{}
		return true
	})
}

// checkFence is check for a round. The first of a server's databases has its INFO looked at for all.
func (d *destination) checkFence(ctx context.Context) error {
	if d.node.Number > 0 {
		d.mu.Lock()
		fence, err := d.do(ctx, "GET", fenceKey)
		d.mu.Unlock()
		if err != nil || fence.Text() == d.token {
			return err
		}
	}
	return d.check(ctx, 0)
}
