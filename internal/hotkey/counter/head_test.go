package counter

import (
	"bytes"
	"testing"
	"time"
)

// A client can store anything, so whatever passes for a head must name parts safely.
func FuzzParseHead(f *testing.F) {
	f.Add([]byte(headMark + "ABCDEFGHIJKLMNOP:16-1f:0,7:-12"))
	f.Add([]byte(headMark + "ABCDEFGHIJKLMNOP:16-1f:0 \r\n,7:12"))
	f.Add([]byte(headMark + "::"))
	f.Fuzz(func(t *testing.T, value []byte) {
		h := parseHead(value)
		if h == nil {
			return
		}
		if again := append(h.prefix(), h.number...); !bytes.Equal(again, value) {
			t.Errorf("%q reads as %q", value, again)
		}
		for _, salt := range h.salts {
			if bytes.ContainsAny([]byte(h.generation+salt), " \r\n{}") {
				t.Errorf("%q names the part %q", value, h.generation+salt)
			}
		}
	})
}

func TestPace(t *testing.T) {
	for name, c := range map[string]struct {
		gap    time.Duration
		stride uint64 // by which the value grows between this loop's increments
		want   int    // the increment that proves the counter busy, or 0
	}{
		"busy here":         {time.Millisecond, 1, busyCount},
		"busy in the fleet": {100 * time.Millisecond, 50, fewestSeen},
		"quiet":             {100 * time.Millisecond, 1, 0},
	} {
		var p pace
		got := 0
		for n := 1; n <= 200 && got == 0; n++ {
			if p.note([]byte("k"), uint64(n)*c.stride, 1, time.Hour+time.Duration(n)*c.gap) {
				got = n
			}
		}
		if got != c.want {
			t.Errorf("%s: busy at increment %d, want %d", name, got, c.want)
		}
	}
}
