package rediscmd

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/proxy/command"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const defaultUser = "default"

// These are Redis's words, which clients recognise.
const (
	notLoggedIn      = "NOAUTH Authentication required."
	helloNotLoggedIn = "NOAUTH HELLO must be called with the client already authenticated, otherwise the " +
		"HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and select the RESP protocol version at the same time"
	wrongPassword = "WRONGPASS invalid username-password pair or user is disabled."
	noPasswordSet = "ERR AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?"
)

func (c *Client) auth(t *command.Task, req *protocol.Request) stage.Result {
	name, args := defaultUser, req.Args[1:]
	switch {
	case c.transaction.open:
		c.transaction.spoil()
		return command.Error("ERR Command not allowed inside a transaction")
	case len(args) > 2:
		return command.Error("ERR syntax error")
	case len(args) == 2:
		name = string(args[0])
	case len(c.Listener().Users) == 0:
		return command.Error(noPasswordSet)
	}
	if !c.logIn(t, name, args[len(args)-1]) {
		return command.Error(wrongPassword)
	}
	return command.OK
}

// logIn serves AUTH and HELLO's AUTH option. As in Redis, a failure leaves an
// earlier login in force.
func (c *Client) logIn(t *command.Task, name string, attempt []byte) (right bool) {
	users := c.Listener().Users
	if len(users) == 0 {
		return name == defaultUser
	}
	// An unknown name takes as long as a wrong password.
	var as access
	var password credentials.Password
	for i := range users {
		if users[i].Name == name {
			as.account, password = &users[i], users[i].Password.Current()
		}
	}
	if right = password.Matches(attempt); right {
		c.access = as
		c.SetAnonymous(false)
	}
	// This holds back the guesses in its pipeline too, and a half-close does not cut it short.
	t.Sleep(c.shared.logins.Delay(fmt.Sprint(c.Peer()), right, c.Routes().Env.Now()))
	return right
}

func (c *Client) logOut() {
	if len(c.Listener().Users) > 0 {
		c.access = access{anonymous: true}
		c.SetAnonymous(true)
	}
}
