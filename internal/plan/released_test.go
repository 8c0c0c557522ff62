package plan

import (
	"os"
	"testing"
)

// The files hold a record of each kind with every field set, as released. They
// never change: a new format gets a new folder.
func TestReleasedRecordsOpenWhole(t *testing.T) {
	opensWhole[Plan](t, "testdata/format1/plan.json")
	opensWhole[Member](t, "testdata/format1/member.json")
	opensWhole[Order](t, "testdata/format1/order.json")
	opensWhole[Version](t, "testdata/format1/version.json")
}

func opensWhole[R Record](t *testing.T, path string) {
	t.Helper()
	stored, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	record, err := Decode[R](stored)
	if err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	if again := Encode(record); again != string(stored) {
		t.Errorf("%s was read as %s", path, again)
	}
}
