package memcachemove

import (
	"bytes"
	"fmt"
	"strconv"
)

// status is a meta reply that carries no value.
type status struct {
	code              string
	cas, flags, bytes uint64
	won               bool // the read took a lease that a client should have
}

const (
	succeeded = "HD"
	miss      = "EN"
	notAdded  = "NS"
	replaced  = "EX"
	vanished  = "NF"
)

func parseStatus(reply []byte) (status, error) {
	words := bytes.Fields(reply)
	if len(words) == 0 {
		return status{}, unexpected(reply)
	}
	s := status{code: string(words[0])}
	switch s.code {
	case succeeded, miss, notAdded, replaced, vanished:
	default:
		return status{}, unexpected(reply)
	}
	for _, word := range words[1:] {
		number, _ := strconv.ParseUint(string(word[1:]), 10, 64) // some flags have none
		switch word[0] {
		case 'c':
			s.cas = number
		case 'f':
			s.flags = number
		case 'W':
			s.won = true
		case 's':
			s.bytes = number
		}
	}
	return s, nil
}

// isPlaceholder reads the reply to inspectRequest.
func (s status) isPlaceholder() bool {
	return s.code == succeeded && s.bytes == 0 && (s.flags == byWriter || s.flags == bySweep)
}

// unexpected quotes only a reply's first line, which holds no value.
func unexpected(reply []byte) error {
	line, _, _ := bytes.Cut(reply, []byte("\r\n"))
	return fmt.Errorf("it answered %.100q", line)
}
