package plan

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func movingTo(level int, phase Phase) *Plan {
	on := func(address string) Document {
		return Document{Revision: 1, Text: "pools: {main: {protocol: redis, servers: [{address: '" + address + "'}]}}"}
	}
	return &Plan{Routing: on("a:1"), Reshard: &Reshard{Level: level, Other: on("b:1"), Homes: []string{"main"}, Phase: phase}}
}

func TestLevelZeroCannotCompileALaterReshard(t *testing.T) {
	p := movingTo(Level, PhaseCopying)
	stored := []byte(Encode(p))
	var seen struct {
		Record struct{ Reshard struct{ Other Document } }
	}
	if err := json.Unmarshal(stored, &seen); err != nil {
		t.Fatal(err)
	}
	if _, err := routing.Parse([]byte(seen.Record.Reshard.Other.Text)); err == nil {
		t.Errorf("it would follow %s", stored)
	}
	if again, err := Decode[Plan](stored); err != nil || again.Reshard.Other != p.Reshard.Other {
		t.Errorf("%s was read as %+v, %v", stored, again, err)
	}
}

func TestAMoveOnAccessIsNotFollowed(t *testing.T) {
	held, err := Compile(movingTo(0, PhaseHold), nil)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := Compile(movingTo(0, PhaseMoving), held); !errors.Is(err, ErrMovingOnAccess) {
		t.Errorf("got %v", err)
	}
}
