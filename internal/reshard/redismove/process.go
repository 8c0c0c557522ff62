package redismove

import (
	"errors"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// A process is what an attempt knows of the one behind an address.
type process struct {
	info resp.Info // the newest
	// Its clock is ahead of the proxy's by something between these.
	aheadLeast, aheadMost time.Duration
}

// observe takes in the reply to an INFO that was sent at asked.
func (p *process) observe(now resp.Info, asked time.Time) error {
	switch {
	case p.info != nil && p.info["run_id"] != now["run_id"]:
		return errors.New("it has restarted, or its address leads to another server")
	case now["role"] == "slave":
		return errors.New("it is a replica")
	}
	if micros := now.Int("server_time_usec"); micros > 0 {
		clock := time.UnixMicro(micros)
		least, most := time.Until(clock), clock.Sub(asked)
		if p.info != nil && least <= p.aheadMost && most >= p.aheadLeast { // or else a clock was set
			least, most = max(least, p.aheadLeast), min(most, p.aheadMost)
		}
		p.aheadLeast, p.aheadMost = least, most
	}
	p.info = now
	return nil
}

// skew is what to add to a time of one process for that of another, in
// milliseconds. It is 0 unless the clocks are seen to differ, and errs early.
func skew(from, to *process) int64 {
	least, most := to.aheadLeast-from.aheadMost, to.aheadMost-from.aheadLeast
	if least <= time.Millisecond && most >= -time.Millisecond {
		return 0
	}
	return least.Milliseconds()
}
