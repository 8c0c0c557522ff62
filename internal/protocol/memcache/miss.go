package memcache

import "github.com/cacheproxy/cacheproxy/internal/protocol"

// AppendMisses implements protocol.Codec.
func (c *Codec) AppendMisses(dst []byte, shape protocol.Shape, _ int) []byte {
	if shape == protocol.NamedItems {
		return c.AppendItemsTail(dst)
	}
	return append(dst, "EN\r\n"...)
}
