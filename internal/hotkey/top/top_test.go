package top

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

var patterns = map[string]string{
	"user:42:profile": "user:*:profile",
	"cart:{42}:items": "cart:{*}:items",
	"job:3f2504e0-4f89-11d3-9a0c-0305e82c3301:state": "job:*:state",
	"job-3f2504e0-4f89-11d3-9a0c-0305e82c3301":       "job-*",
	"etag:9e107d9d372bb6826bd81d3542a419d6":          "etag:*",
	"token:01ARZ3NDEKTSV4RRFFQ69G5FAV":               "token:*",
	"api:v2:feed:user17":                             "api:v2:feed:user*",
	"views/products/17-20240101":                     "views/products/*-*",
	"blob:\xff\x00:size":                             "blob:*:size",
	"café:7":                                         "café:*",
	"a:b:c:d:e:f:g:h:i:j":                            "a:b:c:d:e:f:g:*",
	"q:" + strings.Repeat("z", 60):                   "q:*",
	"config":                                         "config",
	"":                                               "*",
}

func TestIDsAreStarred(t *testing.T) {
	for key, want := range patterns {
		if got := string(appendPattern(nil, []byte(key), false)); got != want {
			t.Errorf("%q gives %q, want %q", key, got, want)
		}
	}
}

func FuzzPattern(f *testing.F) {
	for key := range patterns {
		f.Add([]byte(key), false)
	}
	f.Fuzz(func(t *testing.T, key []byte, cut bool) {
		pattern := string(appendPattern(nil, key, cut))
		if pattern == "" || !utf8.ValidString(pattern) || len(pattern) > maxSegments*(maxSegmentSize+1) {
			t.Fatalf("%q gives %q", key, pattern)
		}
		if rows := fold([]Prefix{{Prefix: pattern, Crowded: 0xff}, {Prefix: pattern + "x", Crowded: 0xff}}, provenKeys); len(rows) == 0 {
			t.Fatalf("%q folds to nothing", pattern)
		}
	})
}

type rig struct {
	*Tracker
	random *rand.Rand
	pool   *routing.Pool
	now    time.Time
}

func newRig(seed uint64) *rig {
	return &rig{New(), rand.New(rand.NewPCG(seed, 1)), &routing.Pool{Name: "main"}, time.Unix(1, 0)}
}

func (r *rig) see(key string) {
	seen := stage.Sighting{Home: r.pool, Pool: r.pool, Weight: 10, Hits: 1, Received: uint32(r.random.IntN(1000)), ClientName: key}
	seen.SetKey([]byte(key))
	r.add(&seen, r.now)
}

// word has no digits, so only its company shows that it is an id.
func word(n uint64) string {
	random, letters := rand.New(rand.NewPCG(n, 2)), make([]byte, 7)
	for i := range letters {
		letters[i] = byte('g' + random.IntN(20))
	}
	return string(letters)
}

func (r *rig) word() string { return word(r.random.Uint64()) }

func ratesOf(r Report) map[string]float64 {
	rates := map[string]float64{}
	for _, p := range r.Prefixes {
		rates[p.Prefix] = p.Requests
	}
	return rates
}

func TestRandomKeysPushOutNoPrefix(t *testing.T) {
	r := newRig(1)
	users := rand.NewZipf(r.random, 1.2, 1, 1e5)
	genuine := map[string]func() string{
		"order:*":         func() string { return fmt.Sprint("order:", r.random.Int()) },
		"app:cart:*":      func() string { return "app:cart:" + r.word() },
		"user:*:post:*":   func() string { return fmt.Sprint("user:", word(users.Uint64()), ":post:", r.random.Int()) },
		"flags:checkout":  func() string { return "flags:checkout" },
		"page_*_rendered": func() string { return "page_" + r.word() + "_rendered" },
	}
	noise := []func() string{
		r.word,
		func() string { return r.word() + ":" + r.word() },
		func() string { return "app:" + r.word() + ":" + r.word() },
		func() string { return r.word() + "_" + r.word() + "_" + r.word() },
	}
	const rounds, noisePerRound = 200, 80 // each real prefix has about 1% of the traffic
	for range rounds {
		for _, key := range genuine {
			r.see(key())
		}
		for i := range noisePerRound {
			r.see(noise[i%len(noise)]())
		}
		if p := r.periods[0]; len(p.appendPrefixes(nil)) > maxPrefixes || max(len(p.keys), len(p.clients)) > maxCounted || len(r.values.byKey) > maxValues {
			t.Fatal("a table is past its bound")
		}
	}
	report := r.Report(r.now.Add(time.Second), "")
	rates, total := ratesOf(report), 0.0
	for prefix := range genuine {
		if math.Abs(rates[prefix]/(10*rounds)-1) > 0.05 {
			t.Errorf("%s has %v of %d", prefix, rates[prefix], 10*rounds)
		}
	}
	for _, rate := range rates {
		total += rate
	}
	if want := 10 * rounds * (len(genuine) + noisePerRound); total != float64(want) || len(rates) != len(genuine)+len(noise) {
		t.Errorf("the rows add up to %v of %d: %v", total, want, rates)
	}
	if len(report.Keys) != 1 || report.Keys[0].Key != "flags:checkout" || report.Clients[0].Name != "flags:checkout" {
		t.Errorf("the hottest keys are %+v, and the busiest client %+v", report.Keys, report.Clients[0])
	}
}

func TestAFirstSegmentCanBeAnID(t *testing.T) {
	r := newRig(2)
	for range 4000 {
		r.see(word(r.random.Uint64N(3000)) + []string{":inbox", ":outbox"}[r.random.IntN(2)])
	}
	if rates := ratesOf(r.Report(r.now, "")); len(rates) != 2 || rates["*:inbox"]+rates["*:outbox"] != 40000 {
		t.Errorf("%d rows: %.300s", len(rates), fmt.Sprint(rates))
	}
}

func TestManyRealNamesStay(t *testing.T) {
	r := newRig(3)
	const names = crowd + 10
	for i := range uint64(names * 30) {
		r.see(fmt.Sprint("app:", word(i%names), ":", i))
	}
	if rates := ratesOf(r.Report(r.now, "")); len(rates) != names {
		t.Errorf("%d rows of %d: %v", len(rates), names, rates)
	}
}

func TestAFleetFoldsWhatNoProxyCould(t *testing.T) {
	var reports []Report
	for seed := range uint64(20) {
		r := newRig(seed)
		for range 5 {
			r.see("user:" + r.word() + ":profile")
		}
		if reports = append(reports, r.Report(r.now, "")); len(reports[seed].Prefixes) != 5 {
			t.Fatalf("one proxy has %v", ratesOf(reports[seed]))
		}
	}
	all := Merge(reports)
	if rates := ratesOf(all); len(rates) != 1 || rates["user:*:profile"] != 1000 || all.Proxies != 20 || *all.Prefixes[0].HitRatio != 1 {
		t.Errorf("%d proxies have %v", all.Proxies, rates)
	}
}

func TestOldTrafficIsForgotten(t *testing.T) {
	r := newRig(4)
	r.see("user:1")
	var rows []int
	for range periods + 1 {
		rows, r.now = append(rows, len(r.Report(r.now, "").Prefixes)), r.now.Add(periodLength)
	}
	if !slices.Equal(rows, []int{1, 1, 1, 0}) || r.periods != nil {
		t.Errorf("the rows went %v, and %d periods are left", rows, len(r.periods))
	}
	if now, later := r.Report(r.now, ""), r.Report(r.now.Add(valueLife), ""); len(now.Values) != 1 || len(later.Values) != 0 {
		t.Errorf("the values are %v, then %v", now.Values, later.Values)
	}
}
