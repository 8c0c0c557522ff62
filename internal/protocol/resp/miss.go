package resp

import (
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// AppendMisses implements protocol.Codec.
func (c *Codec) AppendMisses(dst []byte, shape protocol.Shape, keys int) []byte {
	return appendNulls(dst, "$-1\r\n", shape, keys)
}

// AppendRESP3Misses is AppendMisses for a client that has chosen RESP3.
func AppendRESP3Misses(dst []byte, shape protocol.Shape, keys int) []byte {
	return appendNulls(dst, "_\r\n", shape, keys)
}

func appendNulls(dst []byte, null string, shape protocol.Shape, keys int) []byte {
	if shape != protocol.Items {
		return append(dst, null...)
	}
	dst = redcon.AppendArray(dst, keys)
	for range keys {
		dst = append(dst, null...)
	}
	return dst
}
