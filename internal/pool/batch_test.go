package pool

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/netloop"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
)

// A dialect's replies say nothing of their requests, yet no two are alike.
type dialect struct {
	codec   protocol.Codec
	shape   protocol.Shape
	reply   func(n, size int) string
	echo    func(mark string) string
	surplus []string
}

var dialects = map[string]dialect{
	"redis": {
		codec:   resp.NewCodec(protocol.Limits{}),
		reply:   func(n, size int) string { return fmt.Sprintf("$%d\r\n%0*d\r\n", size, size, n) },
		echo:    func(mark string) string { return mark[strings.LastIndexByte(mark, '$'):] },
		surplus: []string{"+OK\r\n", "-ERR surplus\r\n", "$16\r\n0123456789abcdef\r\n", ">1\r\n+push\r\n"},
	},
	"memcached": {
		codec: memcache.NewCodec(protocol.Limits{}),
		shape: protocol.Meta,
		reply: func(n, size int) string { return fmt.Sprintf("VA %d\r\n%0*d\r\n", size, size, n) },
		echo: func(mark string) string {
			return map[string]string{"mn\r\n": "MN\r\n", "version\r\n": "VERSION 1.6.45\r\n"}[mark]
		},
		surplus: []string{"HD\r\n", "SERVER_ERROR surplus\r\n", "ERROR\r\n", "MN\r\n", "VERSION 1\r\n"},
	},
}

// A caller is a call, its receiver and its account.
type caller struct {
	Call
	want     string
	outcomes []string
	balance  int
}

const failedCall = "failed"

func (c *caller) Charge(bytes int) bool { c.balance += bytes; return true }
func (c *caller) Refund(bytes int)      { c.balance -= bytes }

func (c *caller) Receive(reply Reply) {
	if reply.Err != nil {
		c.outcomes = append(c.outcomes, failedCall)
	} else {
		c.outcomes = append(c.outcomes, string(reply.Bytes()))
	}
}

// A rig plays the server of a link. All of a trial happens inside one task of the
// loop, so nothing reaches the socket.
type rig struct {
	dialect
	backend *Backend
	link    *link
	callers []*caller
	lines   []string // what a sound server would send, one for each call and mark
}

func newLoopWithListener(t *testing.T) (*netloop.Loop, string) {
	t.Helper()
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	return startLoop(t), listener.Addr().String()
}

// trial lets play act as the server, checks that each call ended once and was
// refunded, and returns how many got their own replies. None may get another.
func trial(t *testing.T, loop *netloop.Loop, address string, d dialect, play func(r *rig)) (served int) {
	t.Helper()
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	socket, err := netloop.Detach(conn)
	if err != nil {
		t.Fatal(err)
	}
	r := &rig{dialect: d}
	loop.Call(func() {
		r.backend = newBackend(&Options{Loop: loop, Log: zap.NewNop(), MaxUnsent: 1 << 20}, Target{}, d.codec, time.Minute)
		r.backend.stats = &counters{}
		r.backend.dialed(socket, netip.Addr{}, nil)
		r.link = r.backend.link
		play(r)
		r.backend.Close()
	})
	for i, c := range r.callers {
		if slices.Equal(c.outcomes, []string{c.want}) {
			served++
		} else if !slices.Equal(c.outcomes, []string{failedCall}) {
			t.Errorf("call %d got %.40q from %.40q", i, c.outcomes, r.lines)
		}
		if c.balance != 0 {
			t.Errorf("call %d is left paying for %d bytes", i, c.balance)
		}
	}
	return served
}

// write sends calls whose replies hold size bytes, and ends the iteration.
func (r *rig) write(calls, size int) {
	for range calls {
		c := &caller{want: r.reply(len(r.callers), size)}
		c.To, c.Account = c, c
		c.Exchange.Expect(r.shape)
		r.backend.Send(&c.Call, []byte("?"))
		r.callers = append(r.callers, c)
	}
	r.link.BeforeWrite()
	out := &r.link.conn.Out
	wire := string(out.AppendTo(nil))
	out.Reset()
	for i, mark := range strings.Split(wire, "?")[1:] {
		r.lines = append(r.lines, r.callers[len(r.callers)-calls+i].want)
		if mark != "" {
			r.lines = append(r.lines, r.echo(mark))
		}
	}
}

// feed offers lines in reads of a size, and spoils each read afterwards.
func (r *rig) feed(lines []string, readSize int) {
	var left []byte
	for read := range slices.Chunk([]byte(strings.Join(lines, "")), readSize) {
		in := slices.Concat(left, read)
		left = slices.Clone(in[r.link.Receive(in):])
		clear(in)
	}
}

func TestNoFaultOfAServerGivesACallAnothersReply(t *testing.T) {
	t.Parallel()
	for name, d := range dialects {
		t.Run(name, func(t *testing.T) {
			loop, address := newLoopWithListener(t)
			for _, batches := range [][]int{{1, 1, 1}, {3, 3}, {2, 1, 2}} {
				for _, readSize := range []int{1, 1 << 10} {
					run := func(fault func(lines []string) []string) int {
						return trial(t, loop, address, d, func(r *rig) {
							for _, calls := range batches {
								r.write(calls, 2)
							}
							r.lines = fault(r.lines)
							r.feed(r.lines, readSize)
						})
					}
					start, proven := 0, 0
					for _, calls := range batches {
						end := start + calls + 1
						atLeast := func(served int) {
							if served < proven {
								t.Errorf("%d calls were served, though %d came before the fault", served, proven)
							}
						}
						atLeast(run(func(lines []string) []string { return slices.Delete(lines, start, end) }))
						for at := start; at < end; at++ {
							atLeast(run(func(lines []string) []string { return slices.Delete(lines, at, at+1) }))
							atLeast(run(func(lines []string) []string { return slices.Insert(lines, at, lines[at]) }))
							for _, line := range d.surplus {
								atLeast(run(func(lines []string) []string { return slices.Insert(lines, at, line) }))
							}
						}
						start, proven = end, proven+calls
					}
					if served := run(slices.Clone); served != proven {
						t.Errorf("a sound server served %d calls of %d", served, proven)
					}
				}
			}
		})
	}
}

func TestRepliesOutliveTheReadsThatBroughtThem(t *testing.T) {
	t.Parallel()
	loop, address := newLoopWithListener(t)
	const calls = 2*maxBatch + 1
	for name, d := range dialects {
		for _, size := range []int{10, smallReply, 20 << 10} {
			for _, readSize := range []int{100, 3000, 64 << 10} {
				for _, marksLost := range []int{0, 1} {
					served := trial(t, loop, address, d, func(r *rig) {
						if r.write(calls, size); len(r.lines) != calls+3 {
							t.Errorf("%s: %d calls had %d marks", name, calls, len(r.lines)-calls)
						}
						r.feed(r.lines[:len(r.lines)-marksLost], readSize)
					})
					if served != calls-marksLost {
						t.Errorf("%s: %d replies of %d bytes were served from reads of %d", name, served, size, readSize)
					}
				}
			}
		}
	}
}

func TestALateMarkTimesOutOnlyItsOwnBatch(t *testing.T) {
	t.Parallel()
	loop, address := newLoopWithListener(t)
	for name, d := range dialects {
		for early := range 3 { // replies that come in time
			served := trial(t, loop, address, d, func(r *rig) {
				r.write(2, 3*smallReply)
				r.write(1, 2)
				r.callers[2].queuedAt += time.Second
				r.feed(r.lines[:early], smallReply)
				r.link.checkDeadlines(loop.Now() + r.backend.Timeout)
				r.feed(r.lines[early:], smallReply)
			})
			if served != 1 {
				t.Errorf("%s: %d calls were served, want only the last", name, served)
			}
		}
	}
}

func TestAServerThatWillNotEchoStillServes(t *testing.T) {
	t.Parallel()
	loop, address := newLoopWithListener(t)
	for answer, name := range map[string]string{
		"+PONG\r\n": "redis",
		"-MISCONF Errors writing to the AOF file\r\n":                       "redis",
		"-NOPERM User app has no permissions to run the 'ping' command\r\n": "redis",
		"ERROR\r\n": "memcached",
	} {
		d := dialects[name]
		d.echo = func(string) string { return answer }
		served := trial(t, loop, address, d, func(r *rig) {
			r.write(2, 2)
			r.write(1, 2)
			r.feed(r.lines, 1)
		})
		if served != 3 {
			t.Errorf("%d calls of 3 were served where marks draw %q", served, answer)
		}
	}
}

func TestAPrivateConnectionsNextClientGetsNothingOfTheLasts(t *testing.T) {
	t.Parallel()
	loop, address := newLoopWithListener(t)
	d := dialects["redis"]
	for answered := range 2 { // calls of the last client, when it left
		for surplus := range 2 {
			served := trial(t, loop, address, d, func(r *rig) {
				r.backend.release = func() {}
				r.write(1, 2)
				r.feed(r.lines[:answered], 1)
				r.backend.ChangeHands()
				r.backend.ChangeHands() // a client may send nothing
				echo := d.echo(string(r.link.conn.Out.AppendTo(nil)))
				r.write(1, 2)
				r.feed(slices.Concat(r.lines[answered:1], r.lines[:surplus], []string{echo}, r.lines[1:]), 1)
			})
			if surplus == 0 && served != 2 {
				t.Errorf("a sound server served %d calls of 2", served)
			}
		}
	}
}

func TestAHeartbeatsPongIsNoMark(t *testing.T) {
	t.Parallel()
	loop, address := newLoopWithListener(t)
	trial(t, loop, address, dialects["redis"], func(r *rig) {
		r.write(1, 2)
		r.write(2, 2)
		r.feed([]string{r.lines[0], r.lines[1], "+surplus\r\n", r.lines[2], "+PONG\r\n"}, 1)
	})
}
