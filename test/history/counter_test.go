package history

import "testing"

func TestCheckCounterFindsEachFault(t *testing.T) {
	t.Parallel()
	first := Increment{Delta: 2, Total: 2, Start: 10, End: 20, Client: 1, Turn: 5}
	for name, second := range map[string]Increment{
		"":             {Delta: 3, Total: 5, Start: 5, End: 10, Client: 1, Turn: 6},
		"lost":         {Delta: 3, Total: 3, Start: 30, End: 40},
		"twice":        {Delta: 3, Total: 8, Start: 30, End: 40},
		"early answer": {Delta: 3, Total: 5, Start: 1, End: 9},
		"out of turn":  {Delta: 3, Total: 5, Start: 10, End: 20, Client: 1, Turn: 4},
	} {
		if err := CheckCounter([]Increment{second, first}); (err == nil) != (name == "") {
			t.Errorf("%q: %v", name, err)
		}
	}
}
