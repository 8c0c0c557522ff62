package replica

import "testing"

func TestATokenDiesWithItsServersRun(t *testing.T) {
	s := &server{health: &health{found: 0xdeadbeef}, tag: newTag("a", nil)}
	const count = 16
	token := s.clientToken(count)
	if got := s.ownToken(token); got != count || tagOf(token) != s.tag {
		t.Fatalf("%#x came back as %#x", token, got)
	}
	s.found = 0xdeadbeed
	if got := s.ownToken(token); got == count || got == 0 {
		t.Errorf("after a restart, %#x stands for %d", token, got)
	}
}
