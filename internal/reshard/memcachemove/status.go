package memcachemove

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
)

// status is a meta reply that carries no value.
type status struct {
	code string
	cas  uint64
	// leased marks a placeholder, since no other copy has a lease.
	leased bool
}

const (
	succeeded = "HD"
	miss      = "EN"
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
	case succeeded, miss, replaced, vanished:
	default:
		return status{}, refusal(reply)
	}
	for _, word := range words[1:] {
		switch word[0] {
		case 'c':
			s.cas, _ = strconv.ParseUint(string(word[1:]), 10, 64)
		case 'W', 'Z':
			s.leased = true
		}
	}
	return s, nil
}

var (
	errNoMemory = errors.New("it has no memory for another item; give it more, or run it without -M")
	errTooLarge = errors.New("an item is too large for it; raise its -I")
)

func refusal(reply []byte) error {
	switch {
	case bytes.HasPrefix(reply, []byte("SERVER_ERROR out of memory")):
		return errNoMemory
	case bytes.HasPrefix(reply, []byte("SERVER_ERROR object too large")):
		return errTooLarge
	}
	return unexpected(reply)
}

// unexpected quotes only a reply's first line, which holds no value.
func unexpected(reply []byte) error {
	line, _, _ := bytes.Cut(reply, []byte("\r\n"))
	return fmt.Errorf("it answered %.100q", line)
}
