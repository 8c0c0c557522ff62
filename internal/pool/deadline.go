package pool

import (
	"slices"
	"time"

	"go.uber.org/zap"
)

const (
	// gracePeriod is how much longer calls wait when the delay is not the server's.
	gracePeriod = 100 * time.Millisecond
	// bulkTransfer is the traffic in one grace period that shows a connection to be
	// busy with large values rather than stuck.
	bulkTransfer = 1 << 20
	// largeWrite is the least that counts towards it: small writes succeed even
	// when the server has hung.
	largeWrite = 32 << 10
)

// checkDeadlines fails overdue calls. Queues are FIFO, so only heads need a look.
func (b *Backend) checkDeadlines() {
	refused := b.refused
	b.refused = nil
	for _, r := range refused {
		b.fail(r.call, r.err)
	}
	now := b.loop.Now()
	if head := b.waiting.head; head != nil && now >= head.queuedAt+b.Timeout {
		b.failed()
		b.failWaiting(b.failure(Unavailable, "did not accept a connection in time"))
	}
	if b.link != nil {
		b.link.checkDeadlines(now)
	}
	if head := b.waiting.head; head != nil {
		b.loop.ScheduleBy(&b.deadlines, head.queuedAt+b.Timeout)
	}
}

// checkDeadlines gives up on overdue calls one by one, so that a single slow
// command does not fail those behind it that still have time. The connection
// goes once nobody is waiting on it, or it is a second timeout behind.
func (l *link) checkDeadlines(now time.Duration) {
	b := l.backend
	if now < l.graceUntil { // called early, for a refusal or a newer call
		b.loop.ScheduleBy(&b.deadlines, l.graceUntil)
		return
	}
	moved := l.moved
	l.moved = 0
	if l.oldest() == nil {
		return
	}
	overdue := now - l.oldest().queuedAt - b.Timeout
	if overdue < 0 {
		b.loop.ScheduleBy(&b.deadlines, now-overdue)
		return
	}
	if l.deservesGrace(now, overdue, moved) {
		l.graceUntil = now + gracePeriod
		b.loop.ScheduleBy(&b.deadlines, l.graceUntil)
		return
	}
	err := b.failure(Timeout, "timed out; the request may still take effect")
	b.failed()
	if l.calls.unmarked > 0 { // calls that waited for the connection may be overdue and unwritten
		l.BeforeWrite()
	}
	expired := l.dropHeld()
	for l.calls.head != nil && now >= l.calls.head.queuedAt+b.Timeout {
		expired.push(l.abandon())
	}
	if l.calls.head == nil || l.abandoned.head != nil && now >= l.abandoned.head.queuedAt+2*b.Timeout {
		b.log.Warn("backend timed out; reconnecting", zap.Duration("timeout", b.Timeout))
		l.end(err)
		b.afterLink()
	} else {
		b.loop.ScheduleBy(&b.deadlines, l.calls.head.queuedAt+b.Timeout)
	}
	b.failAll(&expired, err)
}

// dropDeadlineIfIdle spares an idle loop a second wake-up for each heartbeat.
// After a client's request the timer stays, as the next request would set it again.
func (l *link) dropDeadlineIfIdle() {
	if b := l.backend; l.idle() && b.waiting.head == nil && len(b.refused) == 0 {
		l.moved = 0
		b.loop.Cancel(&b.deadlines)
	}
}

// deservesGrace holds while large values keep the connection busy, and once
// after the proxy itself was paused, as the request may only just have left.
func (l *link) deservesGrace(now, overdue time.Duration, moved int) bool {
	busy := moved >= bulkTransfer && now-l.activeAt < gracePeriod
	paused := overdue > gracePeriod && l.graceUntil-gracePeriod < l.oldest().queuedAt
	return busy || paused
}

// abandon removes the oldest call, leaving a stand-in to swallow its reply.
func (l *link) abandon() *Call {
	l.dropPartial()
	call := l.calls.pop()
	standIn := &Call{Exchange: call.Exchange, Prelude: call.Prelude, marked: call.marked, queuedAt: call.queuedAt}
	standIn.Exchange.Names = slices.Clone(call.Exchange.Names)
	standIn.Exchange.Sizes = slices.Clone(call.Exchange.Sizes)
	l.abandoned.push(standIn)
	return call
}
