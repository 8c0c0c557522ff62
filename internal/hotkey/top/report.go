package top

import (
	"cmp"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// A report lists so many prefixes, and so many keys, values and clients.
	listedPrefixes = 100
	listed         = 50
	// minSamples keeps a key that was merely lucky from passing for a hot one.
	minSamples = 10

	// UnixClient is the address of a client on a Unix socket.
	UnixClient = "unix"
)

// A Report is the body of /v1/top. Each list has the greatest first.
type Report struct {
	// Proxy is the one that answered, and Proxies how many the figures are of.
	Proxy   string `json:"proxy,omitempty"`
	Proxies int    `json:"proxies"`
	// Silent are the members that were asked in vain.
	Silent []Silent `json:"silent,omitempty"`
	// Hiding counts the proxies that gave aliases for names.
	Hiding int `json:"hiding"`
	// Window is the seconds that the rates cover, or 0 if there was no traffic.
	Window float64 `json:"window_seconds"`

	Prefixes []Prefix `json:"prefixes"`
	Values   []Value  `json:"biggest_values"`
	Keys     []Key    `json:"hottest_keys"`
	Clients  []Client `json:"clients"`
}

// Silent is a member that gave no report.
type Silent struct {
	Proxy string `json:"proxy"`
	Cause string `json:"cause"`
}

// A Load is traffic, counted by keys. In a Report its figures are a second.
type Load struct {
	Requests float64 `json:"rate"`
	Writes   float64 `json:"write_rate"`
	Hits     float64 `json:"hit_rate"`
	Misses   float64 `json:"miss_rate"`
	Errors   float64 `json:"error_rate"`
	Sent     float64 `json:"request_byte_rate"`
	Received float64 `json:"reply_byte_rate"`
	// HitRatio is set in a Report, unless nothing was looked up.
	HitRatio *float64 `json:"hit_ratio"`
	// Latency is the mean.
	Latency float64 `json:"latency_seconds"`
	// Samples is how many sightings it all rests on.
	Samples int `json:"samples"`
}

// A Place is where a key is.
type Place struct {
	Pool     string `json:"pool"`
	Database int    `json:"database,omitempty"`
}

// A Prefix is the keys of one pattern. An empty one stands for the rest of its pool's.
type Prefix struct {
	Place
	Prefix string `json:"prefix"`
	Load
	Hidden bool `json:"hidden,omitempty"`

	// These let a fleet's rows be folded again. Variety has a bit set for each key, by
	// its hash, and Crowded one for each segment that was starred for its many values.
	Variety uint32 `json:"variety,omitempty"`
	Crowded uint8  `json:"crowded,omitempty"`
}

// A Name is a key's.
type Name struct {
	Place
	// Key is quoted, with backslash escapes, if it is not UTF-8. KeyBase64 is then set too.
	Key       string `json:"key"`
	KeyBase64 []byte `json:"key_base64,omitempty"`
	// Cut says that this is only the start of the key.
	Cut bool `json:"cut,omitempty"`
}

// A Key is a busy one.
type Key struct {
	Name
	Load
}

// A Value is a large one. Its size includes the protocol's framing.
type Value struct {
	Name
	Bytes int       `json:"bytes"`
	Seen  time.Time `json:"seen"`
}

// A Client is the connections from one host that have one name, perhaps none.
type Client struct {
	Pool    string `json:"pool"`
	Address string `json:"address"`
	Name    string `json:"name,omitempty"`
	Load
}

func (n keyName) shown() Name {
	name := Name{Place: n.Place, Key: n.key, Cut: n.cut}
	if !utf8.ValidString(n.key) {
		name.Key, name.KeyBase64 = strconv.Quote(n.key), []byte(n.key)
	}
	return name
}

// Raw returns the key's own bytes.
func (n *Name) Raw() []byte {
	if n.KeyBase64 != nil {
		return n.KeyBase64
	}
	return []byte(n.Key)
}

func (n *Name) identity() keyName { return keyName{n.Place, string(n.Raw()), n.Cut} }

func loadOf(seen *stage.Sighting) Load {
	weight := float64(seen.Weight)
	load := Load{
		Requests: weight, Hits: weight * float64(seen.Hits), Misses: weight * float64(seen.Misses),
		Sent: weight * float64(seen.Sent), Received: weight * float64(seen.Received), Latency: seen.Took.Seconds(), Samples: 1,
	}
	if seen.Write {
		load.Writes = weight
	}
	if seen.Failed {
		load.Errors = weight
	}
	return load
}

// Bytes are those of requests and replies.
func (l *Load) Bytes() float64 { return l.Sent + l.Received }

func (l *Load) add(m Load) {
	if l.Requests += m.Requests; l.Requests > 0 {
		l.Latency += (m.Latency - l.Latency) * m.Requests / l.Requests
	}
	l.Writes += m.Writes
	l.Hits += m.Hits
	l.Misses += m.Misses
	l.Errors += m.Errors
	l.Sent += m.Sent
	l.Received += m.Received
	l.Samples += m.Samples
}

// finish turns the counts of so many seconds into rates.
func (l *Load) finish(seconds float64) {
	for _, count := range []*float64{&l.Requests, &l.Writes, &l.Hits, &l.Misses, &l.Errors, &l.Sent, &l.Received} {
		*count /= seconds
	}
	if l.HitRatio = nil; l.Hits+l.Misses > 0 {
		ratio := l.Hits / (l.Hits + l.Misses)
		l.HitRatio = &ratio
	}
}

func (r *Report) keepPool(pool string) {
	if pool == "" {
		return
	}
	r.Prefixes = slices.DeleteFunc(r.Prefixes, func(p Prefix) bool { return p.Pool != pool })
	r.Values = slices.DeleteFunc(r.Values, func(v Value) bool { return v.Pool != pool })
	r.Keys = slices.DeleteFunc(r.Keys, func(k Key) bool { return k.Pool != pool })
	r.Clients = slices.DeleteFunc(r.Clients, func(c Client) bool { return c.Pool != pool })
}

// summarize makes a report of the counts of one proxy's periods.
func (r *Report) summarize() {
	r.addUp()
	r.Keys = slices.DeleteFunc(r.Keys, func(k Key) bool { return k.Samples < minSamples && k.Requests > float64(k.Samples) })
	r.rank(r.Window)
}

// Merge adds up the reports of several proxies.
func Merge(reports []Report) (all Report) {
	for _, r := range reports {
		all.Proxies, all.Hiding, all.Window = all.Proxies+r.Proxies, all.Hiding+r.Hiding, max(all.Window, r.Window)
		all.Prefixes, all.Values = append(all.Prefixes, r.Prefixes...), append(all.Values, r.Values...)
		all.Keys, all.Clients = append(all.Keys, r.Keys...), append(all.Clients, r.Clients...)
		all.Silent = append(all.Silent, r.Silent...)
	}
	all.addUp()
	all.rank(1)
	return all
}

// addUp leaves one row for each name.
func (r *Report) addUp() {
	r.Prefixes = fold(r.Prefixes, provenKeys)
	r.Keys = sum(r.Keys, (*Key).identity, func(to, from *Key) { to.add(from.Load) })
	r.Clients = sum(r.Clients, func(c *Client) [3]string { return [3]string{c.Pool, c.Address, c.Name} }, func(to, from *Client) { to.add(from.Load) })
	r.Values = sum(r.Values, (*Value).identity, func(to, from *Value) {
		if from.Bytes > to.Bytes {
			*to = *from
		}
	})
}

// sum joins, in place, the rows that have one name. It never returns nil, which JSON would show.
func sum[Row any, Name comparable](rows []Row, nameOf func(*Row) Name, join func(to, from *Row)) []Row {
	if len(rows) == 0 {
		return []Row{}
	}
	places, out := map[Name]int{}, rows[:0]
	for i := range rows {
		name := nameOf(&rows[i])
		if at, known := places[name]; known {
			join(&out[at], &rows[i])
		} else {
			places[name], out = len(out), append(out, rows[i])
		}
	}
	return out
}

// rank keeps the greatest of each list, whose counts are of so many seconds.
func (r *Report) rank(seconds float64) {
	r.Prefixes = heaviestPrefixes(r.Prefixes, listedPrefixes)
	slices.SortFunc(r.Values, func(a, b Value) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Key, b.Key)) })
	slices.SortFunc(r.Keys, func(a, b Key) int { return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Key, b.Key)) })
	slices.SortFunc(r.Clients, func(a, b Client) int {
		return cmp.Or(cmp.Compare(b.Requests, a.Requests), cmp.Compare(a.Address, b.Address), cmp.Compare(a.Name, b.Name))
	})
	r.Values, r.Keys, r.Clients = first(r.Values), first(r.Keys), first(r.Clients)
	for i := range r.Prefixes {
		r.Prefixes[i].finish(seconds)
	}
	for i := range r.Keys {
		r.Keys[i].finish(seconds)
	}
	for i := range r.Clients {
		r.Clients[i].finish(seconds)
	}
}

func first[Row any](rows []Row) []Row { return slices.Clone(rows[:min(len(rows), listed)]) }

// Hidden returns the report with an alias for each prefix, key and client.
func (r Report) Hidden(alias func([]byte) string) Report {
	r.Hiding = r.Proxies
	r.Prefixes, r.Values, r.Keys, r.Clients = slices.Clone(r.Prefixes), slices.Clone(r.Values), slices.Clone(r.Keys), slices.Clone(r.Clients)
	hide := func(n *Name) { *n = Name{Place: n.Place, Key: alias(n.Raw())} }
	for i := range r.Prefixes {
		if p := &r.Prefixes[i]; p.Prefix != "" {
			*p = Prefix{Place: p.Place, Prefix: alias([]byte(p.Prefix)), Load: p.Load, Hidden: true}
		}
	}
	for i := range r.Values {
		hide(&r.Values[i].Name)
	}
	for i := range r.Keys {
		hide(&r.Keys[i].Name)
	}
	for i := range r.Clients {
		c := &r.Clients[i]
		c.Address, c.Name = alias([]byte(c.Address+" "+c.Name)), ""
	}
	return r
}
