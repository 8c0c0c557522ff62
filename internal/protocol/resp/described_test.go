package resp

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// describeOn returns a server's item of COMMAND INFO, with a name that the table lacks.
func describeOn(t testing.TB, server *testbed.RedisConn, name string) Value {
	t.Helper()
	server.Send(string(AppendDescribe(nil, []string{name})) + "PING\r\n")
	var reply []byte
	for line := server.Line(); line != "+PONG"; line = server.Line() {
		reply = append(append(reply, line...), "\r\n"...)
	}
	return Value(strings.Replace(string(Value(reply).Items()[0]), string(AppendBulk(nil, name)), string(AppendBulk(nil, "new")), 1))
}

func classifyWith(d *Description, words string) *protocol.Request {
	req := &protocol.Request{Action: protocol.Answer, Args: Value(array(words)).Words(), Rejected: true, Unlisted: true}
	d.Classify(req)
	return req
}

// The server's built-in commands stand in for new ones, since it can say what their keys are.
func TestDescriptionsFindTheServersKeys(t *testing.T) {
	server, checked := testbed.DialRedis(t, testbed.Redis(t).Addr), 0
	examples := slices.Clone(movableKeyExamples)
	for _, theirs := range serverCommands(server.Do("COMMAND").Items) {
		if !slices.Contains(theirs.flags, "movablekeys") && !strings.Contains(theirs.name, "|") {
			examples = append(examples, theirs.example())
		}
	}
	for _, example := range examples {
		d := Describe(describeOn(t, server, strings.Fields(example)[0]))
		if d == nil {
			continue // a later version's
		}
		want := texts(server.Do(strings.Fields("COMMAND GETKEYS " + example)...))
		if req := classifyWith(d, example); req.Action == protocol.Forward {
			if checked++; len(want) == 0 || fmt.Sprintf("%q", req.Keys) != fmt.Sprintf("%q", want) {
				t.Errorf("%s: keys %q, want %q", example, req.Keys, want)
			}
		}
		// Those that are refused for other reasons still show how keywords are read.
		if keys, certain := d.keys.find(Value(array(example)).Words()); certain && d.keys != nil && fmt.Sprintf("%q", keys) != fmt.Sprintf("%q", want) {
			t.Errorf("%s: found %q, want %q", example, keys, want)
		}
	}
	if checked < 140 {
		t.Errorf("checked only %d commands", checked)
	}

	twice := classifyWith(Describe(describeOn(t, server, "georadius")), "georadius a 0 0 1 km store d store e")
	if !twice.Rejected {
		t.Errorf("a repeated keyword gave the keys %q", twice.Keys)
	}
	reads, writes, pair := Describe(describeOn(t, server, "get")), Describe(describeOn(t, server, "incr")), Describe(describeOn(t, server, "rename"))
	if req := classifyWith(reads.Merge(nil), "new k"); req.Rejected || req.Command.Is(protocol.Write) {
		t.Errorf("a read gave %+v", req)
	}
	if req := classifyWith(reads.Merge(writes), "new k"); req.Rejected || !req.Command.Is(protocol.Write) {
		t.Errorf("what writes on one server gave %+v", req)
	}
	if req := classifyWith(writes.Merge(pair), "new a b"); !strings.Contains(string(req.Reply), disputed) {
		t.Errorf("servers that disagree gave %+v", req)
	}
}

func FuzzDescribe(f *testing.F) {
	server := testbed.DialRedis(f, testbed.Redis(f).Addr)
	for _, example := range append(slices.Clone(movableKeyExamples), "mset a 1 b 2", "object freq k") {
		f.Add([]byte(describeOn(f, server, strings.Fields(example)[0])), example)
	}
	f.Fuzz(func(t *testing.T, item []byte, words string) {
		d := Describe(item)
		if d == nil || len(strings.Fields(words)) == 0 {
			return
		}
		req := classifyWith(d.Merge(d), words)
		if req.Action == protocol.Forward && (len(req.Keys) == 0 || len(req.Keys) >= len(req.Args)) {
			t.Fatalf("%q has the keys %q", words, req.Keys)
		}
	})
}
