package hotkey

import (
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func TestALargeFleetSpreadsItsReports(t *testing.T) {
	table, err := routing.Parse([]byte("pools: {main: {protocol: redis, servers: [{address: 'a:1'}, {address: 'b:1'}]}}"))
	if err != nil {
		t.Fatal(err)
	}
	view := &plan.View{Plan: &plan.Plan{}, Table: table}
	// prompt counts the proxies that report within 100 ms.
	prompt := func(proxies int, rate float64) (count int) {
		load := plan.Load{Reads: rate}
		reports := []plan.Report{{Pool: "main", Total: load, Keys: []plan.KeyLoad{{Key: []byte("k"), Load: load}}}}
		for i := range proxies {
			if reportWait(reports, view, proxies, float64(i)/float64(proxies)) < 100*time.Millisecond {
				count++
			}
		}
		return count
	}
	for _, proxies := range []int{10, 200, 2000, 20000} {
		if count := prompt(proxies, 50); count < 3 || count > 70 {
			t.Errorf("%d of %d proxies report at once", count, proxies)
		}
	}
	if count := prompt(2000, 5000); count != 2000 {
		t.Errorf("only %d proxies report a key that each alone makes hot", count)
	}
	view.Plan.HotKeys = []plan.HotKey{{Pool: "main", Key: []byte("k")}}
	if count := prompt(2000, 5000); count > 70 {
		t.Errorf("%d proxies hurry to report a key that is listed", count)
	}
}
