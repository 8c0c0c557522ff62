package resp

import (
	"errors"
	"fmt"
	"testing"
)

func TestAValueIsReadInPlace(t *testing.T) {
	reply := Value("*8\r\n+n\r\n:-7\r\n$4\r\nlist\r\n*3\r\n$3\r\na\r\n\r\n$0\r\n\r\n$-1\r\n+info\r\n$13\r\n# S\r\nup:12\r\n\n\r\n+err\r\n-ERR no\r\n")
	list := reply.Field("list")
	if got := fmt.Sprintf("%q", list.Words()); got != `["a\r\n" "" ""]` {
		t.Errorf("the list is %s", got)
	}
	if items := list.Items(); items[1].Bytes() == nil || items[1].IsNull() || items[2].Bytes() != nil || !items[2].IsNull() {
		t.Error("an empty string and a null are not told apart")
	}
	if n, up := reply.Field("n").Int(), reply.Field("info").Info().Int("up"); n != -7 || up != 12 {
		t.Errorf("the numbers are %d and %d", n, up)
	}
	if err := reply.Field("err").Err(); !errors.Is(err, Error("ERR no")) || reply.Err() != nil {
		t.Errorf("the error is %v", err)
	}
	if got := Value("%1\r\n+role\r\n$6\r\nmaster\r\n").Field("role").Text(); got != "master" {
		t.Errorf("a map has %q", got)
	}
	for _, other := range []Value{nil, reply.Field("absent"), Value("*-1\r\n"), Value("_\r\n")} {
		if _, isNumber := other.Number(); isNumber || other.Bytes() != nil || other.Items() != nil || other.Err() != nil {
			t.Errorf("%q has content", other)
		}
	}
}
