package admin

import (
	"context"
	"embed"
	"encoding/json"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/cacheproxy/cacheproxy/internal/routing/placement"
)

//go:embed assets
var assets embed.FS

// The page shows keys, which clients choose. It builds text nodes only, and this
// policy has the browser refuse markup from a string, and anything from elsewhere.
const pagePolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; require-trusted-types-for 'script'"

// snapshotLife bounds what open pages cost etcd and the event loops, however
// many there are.
const snapshotLife = 500 * time.Millisecond

// A snapshot is all that the page draws at one moment. It ships with the page,
// so unlike /v1 its form may change in any release.
type snapshot struct {
	Status
	// Clock is in seconds and never steps. The page takes rates from two snapshots.
	Clock   float64                     `json:"clock"`
	Loads   map[string]*PoolLoad        `json:"loads"`
	Layouts map[string]placement.Layout `json:"layouts"`
	HotKeys []ownedKey                  `json:"hot_keys"`
	Terms   []Term                      `json:"terms"`
	// Fates has a sentence for each server that is out, by pool.
	Fates map[string]map[string]string `json:"fates"`
	// OfferLogin is set if logging in would show key names.
	OfferLogin bool `json:"offer_login"`
}

type ownedKey struct {
	HotKey
	Owner string `json:"owner"`
}

// page serves the status page.
type page struct {
	guard    *guard
	layouts  *layouts
	dataPath *prometheus.Registry

	mu            sync.Mutex
	shown, hidden encodedSnapshot // with key names, and without
}

type encodedSnapshot struct {
	body    []byte
	takenAt time.Time
}

func addPage(mux *http.ServeMux, guard *guard, layouts *layouts) {
	p := &page{guard: guard, layouts: layouts, dataPath: prometheus.NewRegistry()}
	p.dataPath.MustRegister(guard.DataPath)
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, r *http.Request) { serveAsset(w, r, "index.html") })
	mux.HandleFunc("GET /assets/{name}", func(w http.ResponseWriter, r *http.Request) { serveAsset(w, r, r.PathValue("name")) })
	mux.HandleFunc("GET /snapshot", guard.handler(p.serveSnapshot))
}

func serveAsset(w http.ResponseWriter, r *http.Request, name string) {
	w.Header().Set("Content-Security-Policy", pagePolicy)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	http.ServeFileFS(w, r, assets, "assets/"+name)
}

func (p *page) serveSnapshot(o Options, w http.ResponseWriter, r *http.Request) {
	body, err := p.recent(context.WithoutCancel(r.Context()), o) // other readers share it
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = w.Write(body) // fails only if the reader has gone
}

func (p *page) recent(ctx context.Context, o Options) ([]byte, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	latest := &p.shown
	if o.HideKeys {
		latest = &p.hidden
	}
	if time.Since(latest.takenAt) < snapshotLife {
		return latest.body, nil
	}
	s, err := p.take(ctx, o)
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(s)
	if err == nil {
		*latest = encodedSnapshot{body, time.Now()}
	}
	return body, err
}

func (p *page) take(ctx context.Context, o Options) (snapshot, error) {
	survey, surveyErr := o.survey(ctx)
	s := snapshot{Status: o.status(survey, surveyErr), HotKeys: []ownedKey{}, Clock: time.Since(p.guard.started).Seconds()}
	s.OfferLogin = o.HideKeys && o.Login != nil && !p.guard.HideKeys
	families, err := p.dataPath.Gather()
	if err != nil {
		return s, err
	}
	s.Loads, s.Terms = LoadsOf(families), terms

	view := o.View()
	if view == nil {
		return s, nil
	}
	s.Pools, s.Layouts = pools(view, survey.Members), p.layouts.of(view.Table) // of one table, so that their indexes agree
	s.Fates = fates(view, s.Loads)
	for _, key := range o.hotKeys(survey, surveyErr) {
		if pool := view.Table.Pool(key.Pool); pool != nil {
			s.HotKeys = append(s.HotKeys, ownedKey{o.showHotKey(key), pool.Servers[pool.Place(key.Key)].Name})
		}
	}
	return s, nil
}
