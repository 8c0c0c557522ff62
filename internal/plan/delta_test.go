package plan

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func sendDelta(t *testing.T, before, after []byte) (size int) {
	t.Helper()
	stored := Encode(NewDelta(before, after))
	delta, err := Decode[Delta]([]byte(stored))
	if err != nil {
		t.Fatal(err)
	}
	if got, err := delta.Apply(before); err != nil || !bytes.Equal(got, after) {
		t.Fatalf("%q became %q, want %q; error %v", before, got, after, err)
	}
	return len(stored)
}

func TestDeltaRebuildsAnyEdit(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	text := func(n int) (b []byte) {
		for range random.IntN(n) {
			b = append(b, "aaaaaab\xff"[random.IntN(8)])
		}
		return b
	}
	for range 300 {
		before := text(600)
		i, j := random.IntN(len(before)+1), random.IntN(len(before)+1)
		sendDelta(t, before, slices.Concat(before[i:], text(40), before[:j], text(3)))
	}
}

func TestDeltaOfOneHotKeyIsSmall(t *testing.T) {
	p := &Plan{}
	for i := range 500 {
		p.Routing.Text += fmt.Sprintf("  - {name: s%d, address: 'cache-%d:6379'}\n", i, i)
		p.HotKeys = append(p.HotKeys, HotKey{Pool: "main", Key: fmt.Append(nil, "key", i), Copies: []Copy{{Server: "s1", State: CopyActive}}})
	}
	before := Encode(p)
	p.HotKeys = slices.Insert(p.HotKeys, 250, HotKey{Pool: "main", Key: []byte("viral"), Copies: []Copy{{Server: "s2", State: CopyAnnounced}}})
	if size := sendDelta(t, []byte(before), []byte(Encode(p))); size > 500 {
		t.Errorf("one key in a plan of %d bytes took %d", len(before), size)
	}
}

func TestDeltaRefusesAnotherBase(t *testing.T) {
	before := bytes.Repeat([]byte("0123456789"), 20)
	delta := NewDelta(before, append(before[:150:150], "new"...))
	for _, base := range [][]byte{nil, before[:100], bytes.Repeat([]byte("x"), 200)} {
		if _, err := delta.Apply(base); err == nil {
			t.Errorf("the delta fitted %q", base)
		}
	}
	for _, broken := range []Delta{{}, {Pieces: []Piece{{From: -1, Length: 1}}}, {Pieces: []Piece{{From: 300}}}, {Pieces: []Piece{{Length: -1}}}} {
		if _, err := broken.Apply(before); err == nil {
			t.Errorf("%+v fitted", broken)
		}
	}
}
