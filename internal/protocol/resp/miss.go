package resp

import (
	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// AppendMisses implements protocol.Codec.
func (c *Codec) AppendMisses(dst []byte, shape protocol.Shape, keys int) []byte {
	if shape != protocol.Items {
		return redcon.AppendNull(dst)
	}
	dst = redcon.AppendArray(dst, keys)
	for range keys {
		dst = redcon.AppendNull(dst)
	}
	return dst
}
