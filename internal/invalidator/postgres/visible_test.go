package postgres

import "testing"

// No test can run a real server's ids past 32 bits.
func TestSnapshotAcrossWraparound(t *testing.T) {
	now, err := parseSnapshot("4294967290:4294967301:4294967290,4294967299")
	if err != nil {
		t.Fatal(err)
	}
	for xid, want := range map[uint32]bool{4294967289: true, 4294967290: false, 4294967295: true, 3: false, 4: true, 5: false, 9: false} {
		if now.sees(xid) != want {
			t.Errorf("sees(%d) is not %v", xid, want)
		}
	}
}

func FuzzSnapshot(f *testing.F) {
	f.Add("4294967290:4294967301:4294967290,4294967299")
	f.Fuzz(func(t *testing.T, text string) {
		s, err := parseSnapshot(text)
		for _, xid := range append(s.running, s.next) {
			if err == nil && s.sees(xid) {
				t.Errorf("%q sees %d, which has not ended", text, xid)
			}
		}
	})
}
