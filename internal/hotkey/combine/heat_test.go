package combine

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

func TestOnlyWriteHotKeysAreFoundAndTheyCool(t *testing.T) {
	t.Parallel()
	var h heat
	var now time.Duration
	random := rand.New(rand.NewPCG(1, 2))
	run := func(requests int, pause time.Duration, next func(dice int) (key string, write bool)) {
		for range requests {
			now += pause
			key, write := next(random.IntN(100))
			h.notice(now, []byte(key), write, 1, 1000)
		}
	}
	cold := func(dice int) (string, bool) { return fmt.Sprint(random.IntN(100_000)), dice%2 == 0 }
	run(10_000, 20*time.Microsecond, func(dice int) (string, bool) {
		switch {
		case dice < 10:
			return "written", dice < 5
		case dice < 60:
			return "read", dice < 12
		}
		return cold(dice)
	})
	if len(h.keys) != 1 || h.keys["written"] == nil {
		t.Errorf("found %v", h.keys)
	}
	run(2*windowSamples+2, 20*time.Microsecond, cold)
	run(500, 20*time.Millisecond, func(int) (string, bool) { return "slow", true })
	if len(h.keys) != 0 {
		t.Errorf("kept %v", h.keys)
	}
}

func TestTheCrowdFollowsTheClients(t *testing.T) {
	t.Parallel()
	var p pace
	var now time.Duration
	for _, clients := range []int{100, 4, 1} {
		inVain := 0
		for range 10_000 {
			if now += 100 * time.Microsecond; clients <= p.others {
				inVain++
			}
			p.learn(now, now-maxLinger, min(clients, p.others+1))
		}
		if want := min(clients, maxCrowd) - 1; p.others < want || p.others > want+1 || inVain > 80 {
			t.Errorf("with %d clients it waits for %d others, and did so in vain %d times in a second", clients, p.others, inVain)
		}
	}
}
