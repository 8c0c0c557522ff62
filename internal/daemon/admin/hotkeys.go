package admin

import (
	"cmp"
	"net/http"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/fleet"
	"github.com/cacheproxy/cacheproxy/internal/hotkey"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// HotKey is an element of /v1/hotkeys. Rates are a second, over the whole fleet.
type HotKey struct {
	Pool     string `json:"pool"`
	Database int    `json:"database,omitempty"`
	// Key is quoted, with backslash escapes, if it is not UTF-8. KeyBase64 is
	// then set too.
	Key       string `json:"key"`
	KeyBase64 []byte `json:"key_base64,omitempty"`

	Rate      float64 `json:"rate"` // reads and writes
	WriteRate float64 `json:"write_rate"`
	ByteRate  float64 `json:"byte_rate"`
	WriteHot  bool    `json:"write_hot"`
	Pinned    bool    `json:"pinned"`

	// Copies counts those being read, which are on Servers. The owner is not one.
	Copies  int      `json:"copies"`
	Servers []string `json:"servers"`
}

func (o Options) serveHotKeys(w http.ResponseWriter, r *http.Request) {
	keys := []HotKey{}
	for _, key := range o.hotKeys(o.survey(r.Context())) {
		keys = append(keys, o.showHotKey(key))
	}
	o.sendJSON(w, keys)
}

// hotKeys answers from a survey, so that every proxy says the same, or failing
// that from the plan in force. The busiest come first.
func (o Options) hotKeys(survey fleet.Survey, err error) []plan.HotKey {
	if err == nil && survey.Plan != nil {
		return surveyedHotKeys(survey)
	}
	if own := o.Fleet.State().Plan; own != nil {
		return busiestFirst(slices.Clone(own.HotKeys))
	}
	return nil
}

// DescribeHotKeys lists a fleet's hot keys, busiest first.
func DescribeHotKeys(survey fleet.Survey, table *routing.Table) []HotKey {
	keys := []HotKey{}
	if survey.Plan != nil {
		for _, key := range surveyedHotKeys(survey) {
			keys = append(keys, describeHotKey(key, table))
		}
	}
	return keys
}

func surveyedHotKeys(survey fleet.Survey) []plan.HotKey {
	keys, demand := slices.Clone(survey.Plan.HotKeys), hotkey.Sum(survey.Members)
	for i := range keys {
		keys[i].Load = demand.Keys[hotkey.NameOf(&keys[i])]
	}
	return busiestFirst(keys)
}

func busiestFirst(keys []plan.HotKey) []plan.HotKey {
	slices.SortStableFunc(keys, func(a, b plan.HotKey) int { return cmp.Compare(b.Load.Requests(), a.Load.Requests()) })
	return keys
}

func (o Options) showHotKey(key plan.HotKey) HotKey {
	if o.HideKeys {
		key.Key = []byte(alias(key.Key))
	}
	if view := o.View(); view != nil {
		return describeHotKey(key, view.Table)
	}
	return describeHotKey(key, nil)
}

// describeHotKey takes the table in force, or nil.
func describeHotKey(key plan.HotKey, table *routing.Table) HotKey {
	out := HotKey{
		Pool: key.Pool, Key: string(key.Key), WriteHot: key.WriteHot, Pinned: key.Pinned, Servers: key.ActiveServers(),
		Rate: key.Load.Requests(), WriteRate: key.Load.Writes, ByteRate: key.Load.Bytes,
	}
	if out.Pool = table.DeclaredName(key.Pool); out.Pool != key.Pool {
		out.Database = table.Pool(key.Pool).Number
	}
	if !utf8.Valid(key.Key) {
		out.Key, out.KeyBase64 = strconv.Quote(out.Key), key.Key
	}
	out.Copies = len(out.Servers)
	return out
}
