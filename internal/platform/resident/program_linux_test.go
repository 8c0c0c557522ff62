package resident

import (
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
)

func TestOnlyUnchangedPagesOfTheProgramAreShed(t *testing.T) {
	t.Parallel()
	var smaps strings.Builder
	for _, m := range []struct {
		heading         string
		anonymous, swap int
	}{
		{"1000-2000 r-xp 00000000 fe:00 7 /opt/cache proxy (deleted)", 0, 0},
		{"2000-3000 r--p 00001000 fe:00 7 /opt/cache proxy (deleted)", 0, 0},
		{"3000-4000 r--p 00002000 fe:00 7 relocated", 4, 0},
		{"4000-5000 r--p 00003000 fe:00 7 relocated and swapped out", 0, 4},
		{"5000-6000 rw-p 00004000 fe:00 7 writable", 0, 0},
		{"6000-7000 r--p 00000000 00:00 0", 0, 0},
		{"7000-8000 r-xp 00000000 fe:00 8 /lib/libc.so.6", 0, 0},
	} {
		fmt.Fprintf(&smaps, "%s\nRss: 4 kB\nAnonymous: %d kB\nSwap: %d kB\nVmFlags: rd ex mr mw me\n", m.heading, m.anonymous, m.swap)
	}
	smaps.WriteString("8000-9000 r--p 00005000 fe:00 7 nothing is known\n")

	want := []mapping{{0x1000, 0x2000, "fe:00 7", true}, {0x2000, 0x3000, "fe:00 7", true}}
	if got := sheddable(strings.NewReader(smaps.String()), 0x1800); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestTheProgramRunsOnAfterShedding(t *testing.T) {
	t.Parallel()
	Shed()
	smaps, err := os.Open("/proc/self/smaps")
	if err != nil {
		t.Fatal(err)
	}
	defer smaps.Close()
	if len(sheddable(smaps, reflect.ValueOf(Shed).Pointer())) == 0 {
		t.Error("this kernel's smaps shows nothing to shed")
	}
}
