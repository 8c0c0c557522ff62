package replica

import (
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/feature"
	"github.com/cacheproxy/cacheproxy/internal/plan"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

func TestProbesBecomeVotes(t *testing.T) {
	// A round has a letter for each of the servers a and b: a capital if it passed. Its
	// votes have those that are down, and in capitals those that may come back.
	for _, c := range []struct{ name, absent, rounds, votes string }{
		{"one failure is no vote", "", "aB AB aB AB", "- - - -"},
		{"two in a row are", "", "aB aB AB", "- a -"},
		{"servers that fail a round apart are reported together", "", "aB ab ab", "- - ab"},
		{"the first to answer again waits for the others", "", "ab ab Ab Ab AB", "- ab ab ab -"},
		{"but not for ever", "", "ab ab Ab Ab Ab Ab Ab Ab", "- ab ab ab ab ab ab b"},
		{"and not for one that is out", "b", "ab ab Ab", "- ab b"},
		{"one that is out must pass three times in a row", "a", "AB AB aB AB AB AB", "- - - - - A"},
	} {
		m := monitor{agent: newAgent(feature.Host{ID: "proxy", Report: func(func(*plan.Member)) {}})}
		var votes []string
		for round := range strings.FieldsSeq(c.rounds) {
			var probes []probe
			for letter := range strings.SplitSeq(round, "") {
				name := strings.ToLower(letter)
				probes = append(probes, probe{id: routing.ServerID(name), absent: name == c.absent, passed: letter != name})
			}
			m.conclude(m.view.Load(), probes)
			vote := ""
			for _, id := range m.lastReport().Down {
				vote += string(id)
			}
			for _, id := range m.lastReport().Reached {
				vote += strings.ToUpper(string(id))
			}
			votes = append(votes, max(vote, "-"))
		}
		if got := strings.Join(votes, " "); got != c.votes {
			t.Errorf("%s: %s gave %s, want %s", c.name, c.rounds, got, c.votes)
		}
	}
}
