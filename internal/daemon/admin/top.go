package admin

import (
	"context"
	"fmt"
	"net/http"
	"strconv"
	"sync"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
	"github.com/cacheproxy/cacheproxy/internal/plan"
)

// A fleet's report is kept for fleetTopLife, or longer in a large fleet. So however many
// ask, a proxy makes about a hundred requests a second of the others for each view, at most.
const (
	fleetTopLife      = time.Second
	fleetTopPerMember = 10 * time.Millisecond
)

// tops serves /v1/top.
type tops struct {
	mu     sync.Mutex
	fleets map[topView]keptTop
}

type topView struct {
	pool   string
	hidden bool
}

type keptTop struct {
	top.Report
	until time.Time
}

func (t *tops) serve(o Options, w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	pool, wholeFleet := query.Get("pool"), false
	if query.Has("fleet") {
		var err error
		if wholeFleet, err = strconv.ParseBool(query.Get("fleet")); err != nil {
			http.Error(w, "fleet must be true or false", http.StatusBadRequest)
			return
		}
	}
	if view := o.View(); pool != "" && (view == nil || view.Table.Pool(pool) == nil || view.Table.Pool(pool).Number > 0) {
		http.Error(w, fmt.Sprintf("there is no pool %q", pool), http.StatusBadRequest)
		return
	}
	var report top.Report
	var err error
	if !wholeFleet {
		report = o.Top.Report(time.Now(), pool)
	} else if report, err = t.ofFleet(context.WithoutCancel(r.Context()), o, pool); err != nil { // other readers share it
		http.Error(w, "etcd could not be asked about the fleet: "+err.Error(), http.StatusServiceUnavailable)
		return
	}
	if report.Proxy = o.Fleet.State().ID; o.HideKeys {
		report = report.Hidden(alias)
	}
	o.sendJSON(w, report)
}

func (t *tops) ofFleet(ctx context.Context, o Options, pool string) (top.Report, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for view, kept := range t.fleets {
		if time.Now().After(kept.until) {
			delete(t.fleets, view)
		}
	}
	view := topView{pool, o.HideKeys}
	if kept, found := t.fleets[view]; found {
		return kept.Report, nil
	}
	survey, err := o.survey(ctx)
	if err != nil {
		return top.Report{}, err
	}
	reader := TopReader{Pool: pool}
	if !o.HideKeys { // a stranger cannot make the proxy send its password anywhere
		reader.Login = o.Login
	}
	report := GatherTop(ctx, survey.Members, func(ctx context.Context, member *plan.Member) (top.Report, error) {
		if member.ID == o.Fleet.State().ID {
			return o.Top.Report(time.Now(), pool), nil
		}
		return reader.OfMember(ctx, member)
	})
	t.fleets[view] = keptTop{report, time.Now().Add(max(fleetTopLife, fleetTopPerMember*time.Duration(len(survey.Members))))}
	return report, nil
}
