package resp

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// movableKeyExamples cover the commands whose keys depend on their arguments.
var movableKeyExamples = []string{
	"eval s 2 a b c", "evalsha s 1 a b", "eval_ro s 1 a b", "evalsha_ro s 2 a b", "fcall f 1 a b", "fcall_ro f 2 a b c",
	"blmpop 0 2 a b left", "bzmpop 0 2 a b min", "lmpop 2 a b left", "zmpop 2 a b min count 2", "sintercard 2 a b limit 1", "zintercard 2 a b limit 1",
	"zdiff 2 a b withscores", "zinter 2 a b weights 1 2", "zunion 1 a withscores",
	"zdiffstore d 2 a b", "zinterstore d 2 a b aggregate max", "zunionstore d 1 a weights 2",
	"xread count 1 streams a b 0 0", "xreadgroup group block c noack streams a b > >",
	"sort a", "sort a limit 0 1 by store get # store d store e", "sort_ro a alpha",
	"georadius a 0 0 1 km", "georadius a 0 0 1 km count 1 store d", "georadiusbymember a store 1 km storedist d",
	"msetex 2 a 1 b 2 ex 5",
}

// serverCommand is a row of COMMAND's reply.
type serverCommand struct {
	name              string
	arity             int
	flags             []string
	first, last, step int
}

func serverCommands(rows []testbed.Reply) (all []serverCommand) {
	for _, row := range rows {
		if subcommands := row.Items[9].Items; len(subcommands) > 0 {
			all = append(all, serverCommands(subcommands)...)
			continue
		}
		number := func(field int) int {
			value, _ := strconv.Atoi(row.Items[field].Text)
			return value
		}
		all = append(all, serverCommand{
			strings.ToLower(row.Items[0].Text), number(1), texts(row.Items[2]), number(3), number(4), number(5),
		})
	}
	return all
}

func texts(list testbed.Reply) (texts []string) {
	for _, item := range list.Items {
		texts = append(texts, item.Text)
	}
	return texts
}

// example makes up a request of a valid length.
func (s serverCommand) example() string {
	words := strings.Split(s.name, "|")
	length := s.arity
	if length < 0 {
		length = -length + 2*max(s.step, 1)
	}
	for len(words) < length {
		words = append(words, fmt.Sprint("arg", len(words)))
	}
	return strings.Join(words, " ")
}

func (s serverCommand) row() *command {
	name, sub, _ := strings.Cut(s.name, "|")
	row := lookUp([]byte(strings.ToUpper(name)))
	if row != nil && row.subcommands != nil {
		return row.subcommand([]byte(sub))
	}
	return row
}

func TestTableAgreesWithServer(t *testing.T) {
	server := testbed.DialRedis(t, testbed.Redis(t).Addr)
	codec := NewCodec(roomy)
	// Redis 7.2 gave these an optional argument.
	lenient := []string{"zrank", "zrevrank"}
	scripts := []string{"eval", "evalsha", "fcall"}

	checked := 0
	for _, theirs := range serverCommands(server.Do("COMMAND").Items) {
		has := func(flag string) bool { return slices.Contains(theirs.flags, flag) }
		ours := theirs.row()
		if ours == nil {
			t.Errorf("the table lacks %+v", theirs)
			continue
		}
		if ours.handler != nil {
			continue
		}
		checked++
		// Where the table has no row for a subcommand, the server checks it.
		if ours.arity != theirs.arity && ours.Name == theirs.name && !has("module") && !slices.Contains(lenient, ours.Name) {
			t.Errorf("%s has arity %d, not %d", ours.Name, theirs.arity, ours.arity)
		}
		// Write concerns a request's keys, and a flush or a function library has none.
		keyless := ours.action == protocol.Special && theirs.first == 0 && !has("movablekeys")
		if writes := has("write") && !keyless || slices.Contains(scripts, ours.Name); ours.Is(protocol.Write) != writes {
			t.Errorf("%s: Write should be %v", ours.Name, writes)
		}
		if ours.action == protocol.Forward && (has("admin") || has("pubsub") || has("blocking") && !strings.HasPrefix(ours.Name, "xread")) {
			t.Errorf("%s is forwarded despite its flags %v", ours.Name, theirs.flags)
		}
		if ours.Is(protocol.Repeatable) && (!has("readonly") || theirs.last != 1 && ours.Name != "mget") {
			t.Errorf("%s is not a read of one key, yet is Repeatable", ours.Name)
		}

		examples := []string{theirs.example()}
		if ours.Name == "select" {
			examples = []string{"select 1"}
		}
		if has("movablekeys") {
			examples = slices.DeleteFunc(slices.Clone(movableKeyExamples), func(example string) bool {
				return !strings.HasPrefix(example, ours.Name+" ")
			})
		}
		if len(examples) == 0 {
			t.Errorf("%s needs an example of its keys", ours.Name)
		}
		for _, example := range examples {
			want := texts(server.Do(strings.Fields("COMMAND GETKEYS " + example)...))
			req := parse(codec, array(example))
			if strings.Contains(example, "subscribe") || strings.Contains(example, "publish") {
				want = nil // a channel is no key
			}
			if req.Action != ours.action || fmt.Sprintf("%q", req.Keys) != fmt.Sprintf("%q", want) {
				t.Errorf("%s: keys %q and reply %q, want keys %q", example, req.Keys, req.Reply, want)
			}
		}
	}
	if checked < 150 {
		t.Errorf("checked only %d commands", checked)
	}
}

// TestEveryRowTakesAnyLength also shows that no row hides another.
func TestEveryRowTakesAnyLength(t *testing.T) {
	codec := NewCodec(roomy)
	for i := range commands {
		if lookUp([]byte(commands[i].Name)) != &commands[i] {
			t.Errorf("%s is listed twice", commands[i].Name)
		}
		for _, row := range append(commands[i:i+1:i+1], commands[i].subcommands...) {
			for extra := range 10 {
				words := strings.ReplaceAll(row.Name, "|", " ") + strings.Repeat(" 2", extra)
				req := parse(codec, array(words))
				if req.Action == protocol.Incomplete || req.Action == protocol.Forward && len(req.Keys) > extra {
					t.Errorf("%s: action %d with keys %q", words, req.Action, req.Keys)
				}
			}
		}
	}
}

func TestLookUpIsExact(t *testing.T) {
	for _, name := range []string{"", "ge", "gett", "\x00get", "get\x00", "zrangebyscorf", "eval\x7fro", "\u017fet"} {
		if row := lookUp([]byte(name)); row != nil {
			t.Errorf("%q found %s", name, row.Name)
		}
	}
}
