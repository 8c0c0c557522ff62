package commands

import (
	"fmt"

	"github.com/tidwall/redcon"
)

// spelling is a version of RESP, and writes the types in which they differ.
type spelling int

const (
	inRESP2 spelling = 2
	inRESP3 spelling = 3
)

func (c *Client) spelling() spelling {
	if c.Client().RESP3 {
		return inRESP3
	}
	return inRESP2
}

func (s spelling) null(dst []byte) []byte {
	if s == inRESP3 {
		return append(dst, "_\r\n"...)
	}
	return redcon.AppendNull(dst)
}

// pairs opens a map.
func (s spelling) pairs(dst []byte, count int) []byte {
	if s == inRESP3 {
		return fmt.Appendf(dst, "%%%d\r\n", count)
	}
	return redcon.AppendArray(dst, 2*count)
}

// aggregate opens a set or a push, by its RESP3 type.
func (s spelling) aggregate(dst []byte, kind byte, count int) []byte {
	if s == inRESP3 {
		return fmt.Appendf(dst, "%c%d\r\n", kind, count)
	}
	return redcon.AppendArray(dst, count)
}

// text is a string for people to read.
func (s spelling) text(dst []byte, text string) []byte {
	if s == inRESP3 {
		return fmt.Appendf(dst, "=%d\r\ntxt:%s\r\n", len("txt:")+len(text), text)
	}
	return redcon.AppendBulkString(dst, text)
}

func appendBulks(dst []byte, words ...string) []byte {
	for _, word := range words {
		dst = redcon.AppendBulkString(dst, word)
	}
	return dst
}
