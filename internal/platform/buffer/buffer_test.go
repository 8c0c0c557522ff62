package buffer

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func randomBytes(random *rand.Rand) []byte {
	p := make([]byte, random.IntN(1<<random.IntN(19)))
	seed := byte(random.Uint32())
	for i := range p {
		p[i] = seed + byte(i) + byte(i>>8)
	}
	return p
}

func TestQueuesBehaveLikeSlices(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var arena Arena
	queues := [2]Queue{arena.NewQueue(), arena.NewQueue()}
	var want [2][]byte
	for step := range 3000 {
		i := random.IntN(2)
		n := random.IntN(len(want[i]) + 1)
		switch random.IntN(3) {
		case 0:
			p := randomBytes(random)
			queues[i].Append(p)
			want[i] = append(want[i], p...)
		case 1:
			queues[1-i].Move(&queues[i], n)
			want[1-i], want[i] = append(want[1-i], want[i][:n]...), want[i][n:]
		case 2:
			queues[i].Discard(n)
			want[i] = want[i][n:]
		}
		for i := range queues {
			if got := queues[i].AppendTo(nil); !bytes.Equal(got, want[i]) || queues[i].Len() != len(got) {
				t.Fatalf("step %d: queue %d holds %d bytes and claims %d, want %d", step, i, len(got), queues[i].Len(), len(want[i]))
			}
		}
	}
	queues[0].Reset()
	queues[1].Reset()
	if arena.InUse() != 0 {
		t.Errorf("%d bytes in use with every queue empty", arena.InUse())
	}
}

func TestSpanBehavesLikeASlice(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	var arena Arena
	span := arena.NewSpan()
	var want []byte
	for step := range 2000 {
		if random.IntN(2) == 0 {
			p := randomBytes(random)
			span.Append(p)
			want = append(want, p...)
		} else {
			n := random.IntN(len(want) + 1)
			span.Discard(n)
			want = want[n:]
		}
		if !bytes.Equal(span.Bytes(), want) {
			t.Fatalf("step %d: span holds %d bytes, want %d", step, span.Len(), len(want))
		}
	}
}

func TestSpanLetsGoOfAHugeRequest(t *testing.T) {
	var arena Arena
	span := arena.NewSpan()
	span.Append(make([]byte, 8<<20))
	span.Discard(8<<20 - 10)
	if arena.InUse() != chunkSizes[0] {
		t.Errorf("10 bytes hold %d", arena.InUse())
	}
}

func TestTrimReleasesOnlyWhatWentUnused(t *testing.T) {
	var arena Arena
	queue := arena.NewQueue()
	use := func(chunks int) {
		queue.Append(make([]byte, chunks*maxQueueChunk))
		queue.Reset()
	}
	use(10)
	if released := arena.Trim(); released != 0 {
		t.Errorf("released %d bytes that were just in use", released)
	}
	use(3)
	if released := arena.Trim(); released != 7*maxQueueChunk {
		t.Errorf("released %d bytes, want 7 chunks", released)
	}
	if arena.Trim(); arena.Spare() != 0 {
		t.Errorf("%d spare bytes after an idle period", arena.Spare())
	}
}
