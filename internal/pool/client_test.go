package pool

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

func dialTest(t *testing.T, client *Client, name protocol.Name, address string) *Conn {
	t.Helper()
	conn, err := client.Dial(t.Context(), Target{Network: "tcp", Address: address, Protocol: name})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	return conn
}

func TestAPipelineMayOutgrowTheSocketInBothDirections(t *testing.T) {
	t.Parallel()
	conn := dialTest(t, &Client{Timeout: testbed.Patience}, protocol.Memcached, testbed.Memcached(t).Addr)
	var requests []Request
	value := func(i int) []byte { return bytes.Repeat([]byte{byte('a' + i%26)}, 200_000) }
	for i := range 100 {
		requests = append(requests,
			Request{Wire: fmt.Appendf(nil, "ms k 200000\r\n%s\r\n", value(i)), Shape: protocol.Meta},
			Request{Wire: []byte("get k\r\n"), Shape: protocol.NamedItems, Keys: [][]byte{[]byte("k")}})
	}
	replies, err := conn.Do(t.Context(), requests...)
	if err != nil {
		t.Fatal(err)
	}
	for i := range 100 {
		if !bytes.Contains(replies[2*i+1], value(i)) {
			t.Fatalf("get %d read %.40q", i, replies[2*i+1])
		}
	}
}

func TestAConnEndsRatherThanGiveAnotherReply(t *testing.T) {
	t.Parallel()
	address := testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
		switch args[0] {
		case "silent":
		case "twice":
			conn.WriteRaw([]byte("+1\r\n+2\r\n"))
		case "large":
			conn.WriteBulkString(strings.Repeat("v", 2000))
		default:
			conn.WriteError("ERR " + args[0])
		}
	})
	const brief = 50 * time.Millisecond
	for name, test := range map[string]struct {
		requests          []Request
		timeout, deadline time.Duration
		want              error // nil for any
	}{
		"a reply too many":       {requests: []Request{Command("twice"), Command("a")}, want: errMiscounted},
		"two for a lone request": {requests: []Request{Command("twice")}, want: errSurplusReply},
		"a reply too few":        {requests: []Request{Command("silent"), Command("a")}, deadline: brief},
		"a reply over the bound": {requests: []Request{Command("large")}},
		"silence":                {requests: []Request{Command("silent")}, timeout: brief, want: os.ErrDeadlineExceeded},
		"the end of the context": {requests: []Request{Command("silent")}, deadline: brief, want: context.DeadlineExceeded},
	} {
		conn := dialTest(t, &Client{MaxReply: 1000}, protocol.Redis, address)
		if _, err := conn.Command(t.Context(), "harmless"); !errors.Is(err, resp.Error("ERR harmless")) {
			t.Fatal(err)
		}
		ctx := t.Context()
		if conn.Timeout = test.timeout; test.deadline > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, test.deadline)
			t.Cleanup(cancel)
		}
		replies, err := conn.Do(ctx, test.requests...)
		if replies != nil || err == nil || test.want != nil && !errors.Is(err, test.want) {
			t.Errorf("%s gave %q and %v", name, replies, err)
		}
	}
}

func TestEachPassesOnNoReplyBeforeItsMark(t *testing.T) {
	t.Parallel()
	const surplusAt = 2*eachBatch + 1
	address := testbed.ScriptedRedis(t, func(conn redcon.Conn, args []string) {
		if conn.WriteString(args[0]); args[0] == fmt.Sprint(surplusAt) {
			conn.WriteString("surplus")
		}
	})
	var requests []Request
	for i := range 3 * eachBatch {
		requests = append(requests, Command(fmt.Sprint(i)))
	}
	visited := 0
	err := dialTest(t, &Client{}, protocol.Redis, address).Each(t.Context(), requests, func(i int, reply []byte, _ bool) {
		if visited++; resp.Value(reply).Text() != fmt.Sprint(i) {
			t.Errorf("request %d got %q", i, reply)
		}
	})
	if visited != 2*eachBatch || !errors.Is(err, errMiscounted) {
		t.Errorf("got %d replies and %v", visited, err)
	}
}

func TestAClientReplacesAConnectionThatItsServerClosed(t *testing.T) {
	t.Parallel()
	server := testbed.Redis(t)
	admin, target := testbed.DialRedis(t, server.Addr), Target{Network: "tcp", Address: server.Addr, Protocol: protocol.Redis}
	var client Client
	defer client.Close()
	var ids []string
	work := func(conn *Conn) error {
		id, err := conn.Command(t.Context(), "CLIENT", "ID")
		if err == nil {
			ids = append(ids, id.Text())
		}
		return err
	}
	if err := errors.Join(client.Use(t.Context(), target, work), client.Use(t.Context(), target, work)); err != nil || ids[0] != ids[1] {
		t.Fatalf("used connections %v: %v", ids, err)
	}
	admin.Want("1", "CLIENT", "KILL", "ID", ids[1])
	if err := client.UseWithRetry(t.Context(), target, work); err != nil {
		t.Fatal(err)
	}
	admin.Want("1", "CLIENT", "KILL", "ID", ids[2])
	if client.Use(t.Context(), target, work) == nil {
		t.Error("work that may not be safe to repeat ran again")
	}
	client.MaxIdle = time.Millisecond
	if err := client.Use(t.Context(), target, work); err != nil {
		t.Fatal(err)
	}
	testbed.Eventually(t, "the idle connection to close", func() bool { return admin.Do("CLIENT", "LIST", "ID", ids[3]).Text == "" })
}
