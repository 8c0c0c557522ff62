package commands

import "github.com/cacheproxy/cacheproxy/internal/protocol"

type transaction struct {
	stateless
	begun, spoiled bool
}

// open reports whether the client is between MULTI and EXEC.
func (t *transaction) open() bool { return t.begun }

// spoil makes an open transaction's EXEC abort, as a refused command must.
func (t *transaction) spoil() { t.spoiled = t.begun }

func (*transaction) handle(*Client, *protocol.Request) Outcome { return Pass }
