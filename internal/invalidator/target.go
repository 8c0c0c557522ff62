package invalidator

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/invalidator/change"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/protocol/memcache"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// maxRedisKey keeps a key that the proxy would refuse from holding up all others for good.
const maxRedisKey = 1 << 20

// A target is a connection to the proxy, for one goroutine. It dials when it has to.
type target struct {
	spec targetSpec
	conn *pool.Conn
}

func (t *target) redis() bool { return t.spec.Protocol == protocol.Redis }

func (t *target) close() {
	if t.conn != nil {
		t.conn.Close()
		t.conn = nil
	}
}

func (t *target) dial(ctx context.Context) (*pool.Conn, error) {
	to := pool.Target{Protocol: t.spec.Protocol, Access: routing.Access{Database: t.spec.Database}}
	to.Network, to.Address = routing.SplitAddress(t.spec.Address)
	if t.spec.TLS != nil {
		to.Access.Secure, to.Access.TLS = true, *t.spec.TLS
	}
	if t.spec.Auth != nil && t.redis() {
		to.Access.Auth = *t.spec.Auth
	}
	conn, err := (&pool.Client{Timeout: t.spec.Timeout}).Dial(ctx, to)
	if err != nil || t.spec.Auth == nil || t.redis() {
		return conn, err
	}
	if err := t.logIn(ctx, conn); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// logIn is memcached's text login: a set whose value is the user and the password.
func (t *target) logIn(ctx context.Context, conn *pool.Conn) error {
	password, err := t.spec.Auth.Open(credentials.FromContext(ctx))
	if err != nil {
		return err
	}
	// A listener with no users would store the password as a value.
	replies, err := conn.Do(ctx, t.get([]byte("cacheproxy-login")))
	if err != nil {
		return err
	} else if !bytes.HasPrefix(replies[0], []byte("CLIENT_ERROR")) {
		return errors.New("the listener asks for no login; give it users, or take auth out of the config")
	}
	login := t.spec.Auth.Username + " " + password.Current().Reveal()
	replies, err = conn.Do(ctx, pool.Request{Wire: fmt.Appendf(nil, "set login 0 0 %d\r\n%s\r\n", len(login), login)})
	if err == nil && string(replies[0]) != "STORED\r\n" {
		err = &pool.Refusal{Command: "the login", Reply: firstLine(replies[0])}
	}
	return err
}

func firstLine(reply []byte) string {
	line, _, _ := bytes.Cut(reply, []byte("\r\n"))
	return string(line[:min(len(line), 200)])
}

// do is for requests that are safe to repeat: the proxy may have closed an idle connection.
func (t *target) do(ctx context.Context, requests ...pool.Request) (replies [][]byte, err error) {
	if t.conn != nil {
		if replies, err = t.conn.Do(ctx, requests...); err == nil {
			return replies, nil
		}
		t.close()
	}
	if t.conn, err = t.dial(ctx); err != nil {
		return nil, err
	}
	if replies, err = t.conn.Do(ctx, requests...); err != nil {
		t.close()
	}
	return replies, err
}

// takes is false for a key that no client can have stored.
func (t *target) takes(key []byte) bool {
	if bytes.HasPrefix(key, []byte(protocol.ReservedPrefix)) {
		return false
	}
	return t.redis() && len(key) <= maxRedisKey || !t.redis() && memcache.IsNameable(key)
}

// remove has one key in a command, so that a failed server fails only its own keys.
func (t *target) remove(key []byte) pool.Request {
	if t.redis() {
		return pool.Request{Wire: resp.AppendCommand(make([]byte, 0, len(key)+24), []byte("DEL"), key)}
	}
	return pool.Request{Wire: memcache.AppendMetaLine(make([]byte, 0, len(key)+8), "md", key, ""), Shape: protocol.Meta}
}

func (t *target) get(key []byte) pool.Request {
	if t.redis() {
		return pool.Command([]byte("GET"), key)
	}
	return pool.Request{Wire: memcache.AppendMetaLine(nil, "mg", key, " v"), Shape: protocol.Meta}
}

func (t *target) setBriefly(key []byte, value string) pool.Request {
	if t.redis() {
		return pool.Command("SET", string(key), value, "EX", "60")
	}
	line := memcache.AppendMetaLine(nil, "ms", key, fmt.Sprintf(" %d T60", len(value)))
	return pool.Request{Wire: append(line, value+"\r\n"...), Shape: protocol.Meta}
}

func acknowledges(reply []byte) bool {
	return reply[0] == ':' || bytes.HasPrefix(reply, []byte("HD")) || bytes.HasPrefix(reply, []byte("NF"))
}

// delete returns the keys that may still be there, and why.
func (t *target) delete(ctx context.Context, keys [][]byte) (left [][]byte, err error) {
	const pipeline = 2048
	for ; len(keys) > 0; keys = keys[min(len(keys), pipeline):] {
		requests := make([]pool.Request, min(len(keys), pipeline))
		for i := range requests {
			requests[i] = t.remove(keys[i])
		}
		replies, failure := t.do(ctx, requests...)
		if failure != nil {
			return append(left, keys...), failure
		}
		for i, reply := range replies {
			if !acknowledges(reply) {
				if left = append(left, keys[i]); err == nil {
					err = &pool.Refusal{Command: "a delete", Reply: firstLine(reply)}
				}
			}
		}
	}
	return left, err
}

// check shows that the proxy answers, and lets us in.
func (t *target) check(ctx context.Context) error {
	request := pool.Command("PING")
	if !t.redis() {
		request = pool.Request{Wire: []byte("version\r\n"), Shape: protocol.Pong}
	}
	replies, err := t.do(ctx, request)
	if err == nil && string(replies[0]) != "+PONG\r\n" && !bytes.HasPrefix(replies[0], []byte("VERSION")) {
		t.close()
		return &pool.Refusal{Command: "a ping", Reply: firstLine(replies[0])}
	}
	return err
}

var errNoNamespace = errors.New("it has no namespace")

// clear invalidates all of a table's keys, if it has a namespace.
//
// To a proxy that has no such pattern, the namespace is a key like any other, and its
// delete succeeds. So this plants a key like each of the table's, and sees that go.
func (t *target) clear(ctx context.Context, table *change.Table) error {
	nonce := rand.Text()[:12]
	var whole, planted [][]byte
	for _, template := range table.Templates {
		if key, constant := template.Constant(); constant {
			whole = append(whole, []byte(key))
		} else {
			planted = append(planted, append(template.Key(slices.Repeat(change.Row{[]byte(nonce)}, len(table.Columns))), nonce...))
		}
	}
	if table.Namespace != "" {
		whole = append(whole, []byte(table.Namespace))
	}
	// A key with no column may be the namespace, even if it is not named as that.
	for _, key := range planted {
		if !slices.ContainsFunc(whole, func(name []byte) bool { return bytes.HasPrefix(key, name) }) {
			_, err := t.delete(ctx, whole)
			return errors.Join(errNoNamespace, err)
		}
	}
	for _, key := range planted {
		if _, err := t.do(ctx, t.setBriefly(key, nonce)); err != nil {
			return err
		}
	}
	if err := t.expect(ctx, planted, nonce, true); err != nil {
		return err
	}
	if _, err := t.delete(ctx, whole); err != nil {
		return err
	}
	return t.expect(ctx, planted, nonce, false)
}

// expect requires that all of the keys have a value, or that all are missing.
func (t *target) expect(ctx context.Context, keys [][]byte, value string, present bool) error {
	for _, key := range keys {
		replies, err := t.do(ctx, t.get(key))
		if err != nil {
			return err
		}
		reply := string(replies[0])
		switch found, missing := strings.Contains(reply, value+"\r\n") && reply[0] != '-', reply == "$-1\r\n" || strings.HasPrefix(reply, "EN"); {
		case found && !present:
			return errors.New("deleting its namespace left a key; add that to the pool's namespaces")
		case missing && present:
			return errors.New("a key that tests its namespace could not be stored; let the target's user write such keys")
		case !found && !missing:
			return &pool.Refusal{Command: "a read that tests its namespace", Reply: firstLine(replies[0])}
		}
	}
	return nil
}
