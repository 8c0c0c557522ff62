package overview

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cacheproxy/cacheproxy/internal/cli/terminal"
	"github.com/cacheproxy/cacheproxy/internal/hotkey/top"
)

// TopOrders are the figures to sort by, the usual one first.
var TopOrders = []string{"requests", "misses", "bytes", "latency"}

func (s TopScreen) sort(r *top.Report) {
	figure := func(l top.Load) float64 {
		return []float64{l.Requests, l.Misses, l.Bytes(), l.Latency}[slices.Index(TopOrders, s.Order)]
	}
	slices.SortStableFunc(r.Prefixes, func(a, b top.Prefix) int { return cmp.Compare(figure(b.Load), figure(a.Load)) })
	slices.SortStableFunc(r.Clients, func(a, b top.Client) int { return cmp.Compare(figure(b.Load), figure(a.Load)) })
}

// topText asks fit how many rows to show of tables of some lengths, beside so many other lines.
func topText(r top.Report, fit func(lengths []int, otherLines int) []int) string {
	text := topHeading(r)
	tables := [][][]string{{loadHeadings("PREFIX")}, {{"POOL", "SIZE", "SEEN", "BIGGEST VALUE"}}, {loadHeadings("HOTTEST KEY")}, {loadHeadings("CLIENT")}}
	for _, p := range r.Prefixes {
		name := "(the rest)"
		if p.Prefix != "" {
			name = terminal.Key([]byte(p.Prefix))
		}
		tables[0] = append(tables[0], loadCells(placeText(p.Place), p.Load, name))
	}
	for _, v := range r.Values {
		age := max(time.Since(v.Seen), 0).Round(time.Second)
		tables[1] = append(tables[1], []string{placeText(v.Place), humanize.IBytes(uint64(v.Bytes)), age.String() + " ago", keyText(v.Name)})
	}
	for _, k := range r.Keys {
		tables[2] = append(tables[2], loadCells(placeText(k.Place), k.Load, keyText(k.Name)))
	}
	for _, c := range r.Clients {
		name := c.Address
		if c.Name != "" {
			name = terminal.Key([]byte(c.Name)) + " at " + name
		}
		tables[3] = append(tables[3], loadCells(c.Pool, c.Load, name))
	}
	var lengths []int
	for _, table := range tables {
		lengths = append(lengths, len(table)-1)
	}
	for i, rows := range fit(lengths, strings.Count(text, "\n")+2*len(tables)) {
		if lengths[i] > 0 {
			text += "\n" + terminal.Table(tables[i][:1+min(rows, lengths[i])])
		}
	}
	return text
}

func topHeading(r top.Report) string {
	var total float64
	for _, p := range r.Prefixes {
		total += p.Requests
	}
	proxies := fmt.Sprintf("%d proxies", r.Proxies)
	if r.Proxies == 1 {
		proxies = "1 proxy"
	}
	text := fmt.Sprintf("%s, %s keys/s, estimated over the last %.0f s\n", proxies, rateText(total), r.Window)
	if len(r.Prefixes) == 0 {
		text = proxies + ", no recent requests\n"
	}
	if len(r.Silent) > 0 {
		text += terminal.Line(fmt.Sprintf("Left out: %d of %d, such as %s: %s", len(r.Silent), r.Proxies+len(r.Silent), r.Silent[0].Proxy, r.Silent[0].Cause)) + "\n"
	}
	if r.Hiding > 0 {
		text += fmt.Sprintf("Names are hidden by %d of %d, each under its own aliases: see hide_keys and admin_login.\n", r.Hiding, r.Proxies)
	}
	return text
}

func loadHeadings(name string) []string {
	return []string{"POOL", "REQ/S", "WRITES", "HITS", "MISS/S", "ERR/S", "BYTES/S", "LATENCY", name}
}

func loadCells(place string, l top.Load, name string) []string {
	hits := "-"
	if l.HitRatio != nil {
		hits = fmt.Sprintf("%.0f%%", 100**l.HitRatio)
	}
	return []string{
		place, rateText(l.Requests), fmt.Sprintf("%.0f%%", 100*l.Writes/l.Requests), hits, rateText(l.Misses), rateText(l.Errors),
		humanize.IBytes(uint64(l.Bytes())), fmt.Sprintf("%.2fms", 1000*l.Latency), name,
	}
}

func rateText(rate float64) string {
	if rate > 0 && rate < 10 {
		return fmt.Sprintf("%.1f", rate)
	}
	return whole(rate)
}

func placeText(p top.Place) string {
	if p.Database > 0 {
		return fmt.Sprintf("%s/db%d", p.Pool, p.Database)
	}
	return p.Pool
}

func keyText(n top.Name) string {
	if n.Cut {
		return terminal.Key(n.Raw()) + " ..."
	}
	return terminal.Key(n.Raw())
}
