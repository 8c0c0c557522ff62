package demo

import "testing"

func TestLoadTellsEveryKindOfRead(t *testing.T) {
	t.Parallel()
	var got tally
	for _, reply := range []string{
		"VALUE k 0 8\r\n00000010\r\nEND\r\n", "VALUE k 0 8\r\n00000011\r\nEND\r\n", "VALUE k 0 8\r\n00000009\r\nEND\r\n",
		"END\r\n", "SERVER_ERROR no\r\n", "",
	} {
		got.countRead("k", reply, 10)
	}
	if want := (tally{reads: 6, stale: 1, misses: 1, failedReads: 2}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
