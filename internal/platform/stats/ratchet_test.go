package stats

import (
	"testing"
	"time"
)

func TestCountersOutliveAPartOfTheirSum(t *testing.T) {
	counter, gauge, durations := Counter("c", ""), Gauge("g", ""), Durations("d", "")
	var ratchet Ratchet
	for _, step := range []struct{ counted, shown int }{{5, 5}, {7, 7}, {2, 7}, {3, 8}} {
		sheet, h := NewSheet(), &Histogram{}
		for range step.counted {
			h.Observe(time.Second)
		}
		ratchet.Fill(sheet, func() {
			sheet.Add(counter, float64(step.counted))
			sheet.Add(gauge, float64(step.counted))
			sheet.AddHistogram(durations, h)
		})
		h = sheet.histograms[series{metric: durations}]
		count, _ := h.cumulative()
		if int(sheet.values[series{metric: counter}]) != step.shown || int(sheet.values[series{metric: gauge}]) != step.counted ||
			int(count) != step.shown || int(h.sum.Seconds()) != step.shown {
			t.Errorf("%+v: the sheet has %v and %+v", step, sheet.values, h)
		}
	}
}
