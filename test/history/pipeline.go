package history

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A pipeliner sends several requests at once, which no library does for memcached.
// Values hold no line break, so it reads by lines.
type pipeliner struct {
	*user
	conn    *testbed.Conn
	replies *bufio.Reader
	depth   int
}

func (l *Load) newPipeliner(u *user, depth int) *pipeliner {
	conn := testbed.Dial(l.t, u.addr)
	return &pipeliner{u, conn, bufio.NewReader(conn), depth}
}

// exchange sends a mix of reads, writes and deletes.
func (p *pipeliner) exchange(keys []string) error {
	var wire strings.Builder
	ops := make([]Op, p.depth)
	for i := range ops {
		op := &ops[i]
		op.Key, op.Kind = keys[p.random.IntN(len(keys))], []Kind{Read, Read, Read, Write, Write, Delete}[p.random.IntN(6)]
		if op.Kind == Write {
			op.Value = fmt.Sprint(op.Key, "=", p.load.values.Add(1))
		}
		wire.WriteString(p.encode(op))
	}
	start := p.load.Now()
	_, err := io.WriteString(p.conn, wire.String())
	for i := range ops {
		err = errors.Join(err, p.receive(&ops[i]))
	}
	return p.record(start, err, ops...)
}

func (p *pipeliner) encode(op *Op) string {
	if p.load.protocol == protocol.Redis {
		return testbed.Command([][]string{Read: {"GET", op.Key}, Write: {"SET", op.Key, op.Value}, Delete: {"DEL", op.Key}}[op.Kind]...)
	}
	return []string{Read: "get " + op.Key, Write: fmt.Sprintf("set %s 0 0 %d\r\n%s", op.Key, len(op.Value), op.Value), Delete: "delete " + op.Key}[op.Kind] + "\r\n"
}

func (p *pipeliner) line() (string, error) {
	line, err := p.replies.ReadString('\n')
	if err == nil && (line[0] == '-' || strings.Contains(line, "ERROR")) {
		err = errors.New(line)
	}
	return strings.TrimSpace(line), err
}

func (p *pipeliner) receive(op *Op) error {
	line, err := p.line()
	if err != nil || op.Kind != Read || line == "END" || line == "$-1" {
		return err
	}
	if op.Value, err = p.line(); err == nil && p.load.protocol == protocol.Memcached {
		_, err = p.line()
	}
	return err
}
