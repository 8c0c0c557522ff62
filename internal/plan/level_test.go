package plan

import (
	"fmt"
	"strings"
	"testing"
)

// The first release reads format 1 only.
func TestAPlansFormatKeepsEarlierLevelsOut(t *testing.T) {
	for level := range Level + 2 {
		stored := Encode(&Plan{MinLevel: level})
		if !strings.HasPrefix(stored, fmt.Sprintf(`{"format":%d,`, 1+level)) {
			t.Errorf("level %d is stored as %s", level, stored)
		}
		if p, err := Decode[Plan]([]byte(stored)); (err == nil) != (level <= Level) || err == nil && p.MinLevel != level {
			t.Errorf("level %d was read as %+v, %v", level, p, err)
		}
	}
}
