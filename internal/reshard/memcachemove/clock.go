package memcachemove

import (
	"bytes"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/routing"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// readingLife is how long one reading is used. An old one only shortens the life of
// a placeholder.
const readingLife = 500 * time.Millisecond

// A clock is one loop's last reading of a server's time.
type clock struct {
	env    stage.Env
	server stage.Server

	reading int64
	until   time.Duration
	waiting []func(now int64, err error) // one for each write in flight, at most
}

func (m *mirror) clockOf(place routing.Place) *clock {
	if m.clocks[place] == nil {
		m.clocks[place] = &clock{env: m.env, server: m.moves.Server(place)}
	}
	return m.clocks[place]
}

func (c *clock) read(anew bool, then func(now int64, err error)) {
	if !anew && c.env.Now() < c.until {
		then(c.reading, nil)
		return
	}
	if c.waiting = append(c.waiting, then); len(c.waiting) == 1 {
		c.server.Send(stage.Client{}, statsRequest(""), protocol.Statistics, c.heard)
	}
}

func (c *clock) heard(result stage.Result) {
	s := stats{}
	for line := range bytes.Lines(result.Reply) {
		s.add(line)
	}
	now, err := s.time()
	if result.Err != nil {
		err = result.Err
	}
	if err == nil {
		c.reading, c.until = now, c.env.Now()+readingLife
	}
	waiting := c.waiting
	c.waiting = nil
	for _, then := range waiting {
		then(now, err)
	}
}
