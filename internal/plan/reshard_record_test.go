package plan

import (
	"errors"
	"testing"
)

func movingTo(level int, phase Phase) *Plan {
	on := func(address string) Document {
		return Document{Revision: 1, Text: "pools: {main: {protocol: redis, servers: [{address: '" + address + "'}]}}"}
	}
	return &Plan{Routing: on("a:1"), Reshard: &Reshard{Level: level, Other: on("b:1"), Homes: []string{"main"}, Phase: phase}}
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
