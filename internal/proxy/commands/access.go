package commands

import (
	"fmt"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/config"
	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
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

// access is who a connection is, and sees each request before any other part.
type access struct {
	stateless
	stranger bool         // must log in first
	account  *config.User // nil for a stranger, and on a listener with no users

	cancelAnswer func() // set while the answer to a login is kept back
}

// intercepts is false for a user with no restrictions, who so costs nothing.
func (a *access) intercepts() bool { return a.stranger || a.restricted() }

func (a *access) restricted() bool { return a.confined() || a.account != nil && a.account.ReadOnly }

func (a *access) reset(c *Client) {
	if a.cancelAnswer != nil {
		a.cancelAnswer()
		a.cancelAnswer = nil
	}
	if len(c.Listener().Users) > 0 {
		a.stranger, a.account = true, nil
		c.SetStranger(true)
	}
}

func (a *access) handle(c *Client, req *protocol.Request) Outcome {
	if req.Command == nil || req.Action == protocol.Close {
		return Pass // the parser has answered, and nothing will run
	}
	var refusal string
	switch name := req.Command.Name; {
	case name == "auth" && !req.Rejected && !c.onlyListens():
		return a.auth(c, req.Args[1:])
	case name == "auth", name == "reset", name == "hello" && a.stranger:
	case a.stranger:
		refusal = notLoggedIn
	case a.restricted():
		refusal = a.objection(req, c.transaction.open())
	}
	if refusal == "" {
		return Pass
	}
	c.transaction.spoil()
	return c.refuse(refusal)
}

func (a *access) auth(c *Client, args [][]byte) Outcome {
	name := []byte(defaultUser)
	switch {
	case c.transaction.open():
		c.transaction.spoil()
		return c.refuse("ERR Command not allowed inside a transaction")
	case len(args) > 2:
		return c.refuse("ERR syntax error")
	case len(args) == 2:
		name = args[0]
	case len(c.Listener().Users) == 0:
		return c.refuse(noPasswordSet)
	}
	if !c.Idle() {
		return Wait
	}
	switch right, delay := a.login(c, name, args[len(args)-1]); {
	case !right:
		return a.turnDown(c, delay)
	case delay > 0:
		return a.holdBack(c, delay, func() { c.finish(stage.Result{Reply: replyOK}) })
	}
	return c.ok()
}

// login serves AUTH and HELLO's AUTH option, and says how long the answer must
// wait. As in Redis, a failure leaves an earlier login in force.
func (a *access) login(c *Client, name, attempt []byte) (right bool, delay time.Duration) {
	users := c.Listener().Users
	if len(users) == 0 {
		return string(name) == defaultUser, 0
	}
	// An unknown name takes as long as a wrong password.
	var account *config.User
	var password credentials.Password
	for i := range users {
		if users[i].Name == string(name) {
			account, password = &users[i], users[i].Password.Current()
		}
	}
	if right = password.Matches(attempt); right {
		a.stranger, a.account = false, account
		c.SetStranger(false)
	}
	return right, c.shared.logins.Delay(fmt.Sprint(c.Peer()), right, c.Env().Now())
}

func (a *access) turnDown(c *Client, delay time.Duration) Outcome {
	if delay == 0 {
		return c.refuse(wrongPassword)
	}
	return a.holdBack(c, delay, func() {
		c.refuse(wrongPassword)
		c.Resume()
	})
}

// holdBack stops an idle session, guesses in its pipeline included, until answer
// resumes it. Nothing hurries that, or a half-close would.
func (a *access) holdBack(c *Client, delay time.Duration, answer func()) Outcome {
	c.Suspend()
	a.cancelAnswer = c.Later(delay, func() {
		a.cancelAnswer = nil
		answer()
	})
	return Done
}

// user names the connection's user.
func (a *access) user() string {
	if a.account == nil {
		return defaultUser
	}
	return a.account.Name
}

// confined reports whether there are keys that the user may not use.
func (a *access) confined() bool { return a.account != nil && a.account.KeyPrefixes != nil }

// mayTouch reports whether the user may use a key, or learn that it exists.
func (a *access) mayTouch(key []byte) bool {
	if !a.confined() {
		return true
	}
	for _, prefix := range a.account.KeyPrefixes {
		if len(key) >= len(prefix) && string(key[:len(prefix)]) == prefix {
			return true
		}
	}
	return false
}

// maySee also hides the proxy's own keys.
func (c *Client) maySee(key []byte) bool { return !protocol.IsReserved(key) && c.access.mayTouch(key) }
