//go:build !linux || portable

package netloop

import "errors"

// batch takes nothing on: only Linux can share a system call between sockets.
type batch struct{}

func (batch) start() error     { return errors.ErrUnsupported }
func (batch) read(*Conn) bool  { return false }
func (batch) write(*Conn) bool { return false }
func (batch) run()             {}
func (batch) close()           {}
