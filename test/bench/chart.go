//go:build linux

package main

import (
	"bytes"
	"fmt"
)

// A chart draws each proxy's CPU per request as a bar, with a column of groups
// for each protocol. A group is scaled to its own longest bar.
type chart struct {
	body    bytes.Buffer
	column  string
	left, y int
	height  int
}

const (
	columnWidth = 410
	labelWidth  = 120
	barLength   = 170
	rowHeight   = 18
	chartTop    = 36
)

// add draws a group. The first runner is the yardstick.
func (c *chart) add(protocol dialect, work workload, runners []*runner) {
	if c.column != protocol.name {
		if c.column != "" {
			c.left += columnWidth
		}
		c.column, c.y = protocol.name, chartTop
	}
	c.y += rowHeight + 4
	fmt.Fprintf(&c.body, `<text x="%d" y="%d" font-weight="bold">%s, %s</text>`+"\n", c.left+12, c.y, protocol, work)
	longest := 0.0
	for _, r := range runners {
		longest = max(longest, r.series(cpu).median())
	}
	for _, r := range runners {
		c.y += rowHeight
		cost := r.series(cpu).median()
		colour, label := "#2a6fdb", fmt.Sprintf("%.1f", cost)
		if r != runners[0] {
			colour, label = "#a5adb8", fmt.Sprintf("%.1f (%.2f ×)", cost, r.over(runners[0], cpu).median())
		}
		start, length := c.left+labelWidth+12, int(barLength*cost/longest)
		fmt.Fprintf(&c.body, `<text x="%d" y="%d" text-anchor="end">%s</text>`, start-6, c.y, r.name)
		fmt.Fprintf(&c.body, `<rect x="%d" y="%d" width="%d" height="13" fill="%s"/>`, start, c.y-11, length, colour)
		fmt.Fprintf(&c.body, `<text x="%d" y="%d">%s</text>`+"\n", start+length+6, c.y, label)
	}
	c.height = max(c.height, c.y+rowHeight)
}

func (c *chart) svg() []byte {
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="100%%" height="100%%" fill="white"/>
<text x="12" y="24" font-size="15">Proxy CPU per request in µs; shorter is better</text>
%s</svg>
`, c.left+columnWidth, c.height, &c.body)
}
