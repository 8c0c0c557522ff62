package testbed

import (
	"encoding/binary"
	"fmt"
	"io"
	"testing"
)

// Opcodes of memcached's binary protocol.
const (
	OpGet        = 0x00
	OpSet        = 0x01
	OpAdd        = 0x02
	OpReplace    = 0x03
	OpDelete     = 0x04
	OpIncrement  = 0x05
	OpDecrement  = 0x06
	OpQuit       = 0x07
	OpFlush      = 0x08
	OpNoOp       = 0x0a
	OpVersion    = 0x0b
	OpGetQ       = 0x09
	OpGetK       = 0x0c
	OpGetKQ      = 0x0d
	OpAppend     = 0x0e
	OpPrepend    = 0x0f
	OpStat       = 0x10
	OpSetQ       = 0x11
	OpTouch      = 0x1c
	OpGAT        = 0x1d
	OpGATK       = 0x23
	OpMechanisms = 0x20
	OpLogIn      = 0x21
)

// Its statuses.
const (
	StatusOK        = 0x00
	StatusNotFound  = 0x01
	StatusExists    = 0x02
	StatusTooLarge  = 0x03
	StatusInvalid   = 0x04
	StatusDenied    = 0x20
	StatusUnknown   = 0x81
	StatusTemporary = 0x86
)

// A Packet is a request or a response in that protocol.
type Packet struct {
	Opcode             byte
	Status             uint16
	Opaque             uint32
	CAS                uint64
	Extras, Key, Value string
}

func (p Packet) String() string {
	return fmt.Sprintf("{opcode %#x status %#x opaque %d cas %d extras %x key %q value %.60q}", p.Opcode, p.Status, p.Opaque, p.CAS, p.Extras, p.Key, p.Value)
}

// WithCAS returns the request with a token.
func (p Packet) WithCAS(token uint64) Packet {
	p.CAS = token
	return p
}

// Store is a set, an add or a replace.
func Store(opcode byte, key, value string, flags, expiry uint32) Packet {
	return Packet{Opcode: opcode, Key: key, Value: value, Extras: string(binary.BigEndian.AppendUint64(nil, uint64(flags)<<32|uint64(expiry)))}
}

// Count is an increment or a decrement.
func Count(opcode byte, key string, delta, initial uint64, expiry uint32) Packet {
	be := binary.BigEndian
	return Packet{Opcode: opcode, Key: key, Extras: string(be.AppendUint32(be.AppendUint64(be.AppendUint64(nil, delta), initial), expiry))}
}

// Touch is a request whose extras are an expiry.
func Touch(opcode byte, key string, expiry uint32) Packet {
	return Packet{Opcode: opcode, Key: key, Extras: string(binary.BigEndian.AppendUint32(nil, expiry))}
}

// Packets returns requests in wire form.
func Packets(requests ...Packet) string {
	var wire []byte
	for be, i := binary.BigEndian, 0; i < len(requests); i++ {
		p := requests[i]
		wire = append(be.AppendUint16(append(wire, 0x80, p.Opcode), uint16(len(p.Key))), byte(len(p.Extras)), 0, 0, 0)
		wire = be.AppendUint32(wire, uint32(len(p.Extras)+len(p.Key)+len(p.Value)))
		wire = append(be.AppendUint64(be.AppendUint32(wire, p.Opaque), p.CAS), p.Extras+p.Key+p.Value...)
	}
	return string(wire)
}

// A BinaryConn is a Conn that also speaks memcached's binary protocol.
type BinaryConn struct{ *Conn }

// DialBinary connects to a memcached server or listener.
func DialBinary(t testing.TB, addr string) *BinaryConn {
	t.Helper()
	return &BinaryConn{Dial(t, addr)}
}

// Response reads one.
func (c *BinaryConn) Response() Packet {
	c.t.Helper()
	header, be := make([]byte, 24), binary.BigEndian
	_, err := io.ReadFull(c, header)
	if must(c.t, err); header[0] != 0x81 || header[5] != 0 {
		c.t.Fatalf("%q is no response", header)
	}
	body := make([]byte, be.Uint32(header[8:]))
	_, err = io.ReadFull(c, body)
	must(c.t, err)
	keyAt := int(header[4])
	valueAt := keyAt + int(be.Uint16(header[2:]))
	return Packet{
		Opcode: header[1], Status: be.Uint16(header[6:]), Opaque: be.Uint32(header[12:]), CAS: be.Uint64(header[16:]),
		Extras: string(body[:keyAt]), Key: string(body[keyAt:valueAt]), Value: string(body[valueAt:]),
	}
}

// Do sends a request, and returns one response.
func (c *BinaryConn) Do(request Packet) Packet {
	c.t.Helper()
	c.Send(Packets(request))
	return c.Response()
}

// Want is Do, and requires a status.
func (c *BinaryConn) Want(status uint16, request Packet) Packet {
	c.t.Helper()
	response := c.Do(request)
	if response.Status != status || response.Opcode != request.Opcode || response.Opaque != request.Opaque {
		c.t.Fatalf("%v gave %v, want status %#x", request, response, status)
	}
	return response
}

// Burst sends requests and a noop, and returns the responses before the noop's.
func (c *BinaryConn) Burst(requests ...Packet) (responses []Packet) {
	c.t.Helper()
	c.Send(Packets(requests...) + Packets(Packet{Opcode: OpNoOp}))
	for response := c.Response(); response.Opcode != OpNoOp; response = c.Response() {
		responses = append(responses, response)
	}
	return responses
}

// Set stores a value, and returns its token.
func (c *BinaryConn) Set(key, value string) uint64 {
	c.t.Helper()
	return c.Want(StatusOK, Store(OpSet, key, value, 0, 0)).CAS
}

// WantValue requires a value, or a miss for "", and returns its token.
func (c *BinaryConn) WantValue(key, value string) uint64 {
	c.t.Helper()
	status := uint16(StatusOK)
	if value == "" {
		status = StatusNotFound
	}
	response := c.Want(status, Packet{Opcode: OpGetK, Key: key})
	if response.Key != key || response.Value != value {
		c.t.Fatalf("read %q as %v, want %.60q", key, response, value)
	}
	return response.CAS
}
