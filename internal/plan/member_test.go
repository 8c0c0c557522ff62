package plan

import (
	"slices"
	"testing"
)

func TestSweepsGoToProxiesFirst(t *testing.T) {
	t.Parallel()
	got := Sweepers([]Member{
		{ID: "library", Host: "a"},
		{ID: "faulty", Host: "b", Admin: "b:9150", Fault: "cannot follow the plan"},
		{ID: "proxy", Host: "c", Admin: "c:9150"},
	})
	if want := []string{"proxy", "library"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
