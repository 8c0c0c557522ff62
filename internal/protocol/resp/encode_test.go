package resp

import (
	"bytes"
	"math"
	"strings"
	"testing"

	"github.com/tidwall/redcon"
)

func TestEncodingAgreesWithAnotherImplementation(t *testing.T) {
	same := func(got, want []byte) {
		t.Helper()
		if !bytes.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	for _, n := range []int{0, 9, 10, 99, 100, 1000} {
		word := strings.Repeat("x", n)
		same(AppendArray(nil, n), redcon.AppendArray(nil, n))
		same(AppendCommand(nil, "GET", word), redcon.AppendAny(nil, []string{"GET", word}))
	}
	for _, n := range []int64{math.MinInt64, -10, -1, 0, 42, math.MaxInt64} {
		same(AppendInt(nil, n), redcon.AppendInt(nil, n))
	}
	const quoting = "ERR unknown command 'a\r\n+OK\n\xff'"
	same(AppendError(nil, quoting), redcon.AppendError(nil, quoting))
}
