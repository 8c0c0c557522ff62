package plan

import (
	"errors"
	"reflect"
	"testing"
	"time"
)

func TestStoredFormIsPinned(t *testing.T) {
	const stored = `{"format":1,"record":{"generation":{"number":3,"nonce":"n"},"published":"2026-01-02T00:00:00Z",` +
		`"routing":{"revision":7,"text":"<a>\n"},"rejection":{"source":{"revision":9,"digest":"d"},"cause":"c"}}}` + "\n"
	p := &Plan{
		Generation: Generation{3, "n"},
		Published:  time.Date(2026, 1, 2, 0, 0, 0, 0, time.UTC),
		Routing:    Document{7, "<a>\n"},
		Rejection:  &Rejection{Source{9, "d"}, "c"},
	}
	if got := Encode(p); got != stored {
		t.Errorf("encoded as %s", got)
	}
	if got, err := Decode[Plan]([]byte(stored)); err != nil || !reflect.DeepEqual(got, p) {
		t.Errorf("decoded as %+v, %v", got, err)
	}
}

func TestDecodeTellsNewerFormatsFromGarbage(t *testing.T) {
	for stored, newer := range map[string]bool{
		`{"format":3,"record":{}}`: true, `{"record":[],"format":3}`: true,
		``: false, `{}`: false, `{"format":1}`: false, `{"format":1,"record":[]}`: false,
	} {
		if _, err := Decode[Plan]([]byte(stored)); err == nil || errors.Is(err, ErrNewerFormat) != newer {
			t.Errorf("%q gave %v", stored, err)
		}
	}
}
