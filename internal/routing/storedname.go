package routing

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"slices"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

const (
	maxMemcachedKey = 250
	// notText has the bytes that a memcached key can hold only in base64.
	notText = " \n\x00"
	// digestHalf is how many bytes fill, in hexadecimal, the place of a version and its padding.
	digestHalf = (protocol.VersionSize + protocol.PaddingSize) / 2
)

// Shortens reports whether a key is too long for a version, or needs base64, in a memcached pool.
func (p *Pool) Shortens(key []byte) bool {
	return p.Protocol == protocol.Memcached && (len(key)+protocol.VersionSuffixSize > maxMemcachedKey || bytes.ContainsAny(key, notText))
}

// StoredBase returns what places a key in a namespace, and starts its stored names. That
// is the key, unless memcached could not take it with a version: it is then the key's
// start and a digest. This is a stored format.
func (p *Pool) StoredBase(key []byte) []byte {
	if !p.Shortens(key) {
		return key
	}
	text := bytes.IndexAny(key, notText)
	if text < 0 {
		text = len(key)
	}
	// The digest is dressed as a version, so no client can name a key that has this base.
	digest := sha256.Sum256(key)
	base := hex.AppendEncode(slices.Clone(key[:min(text, MaxKeptPrefix)]), digest[:digestHalf])
	return hex.AppendEncode(append(base, protocol.VersionMark...), digest[digestHalf:2*digestHalf])
}

// PlacedAs returns the key by which the pool places a client's key.
func (p *Pool) PlacedAs(key []byte) []byte {
	if name, _ := p.Namespaces.Of(key); name != nil {
		return p.AppendVersionKey(nil, key) // any version would do
	}
	return key
}

// KeptPrefix returns the start of the key that a shortened base was made of.
func KeptPrefix(base []byte) []byte {
	return base[:max(len(base)-protocol.VersionSuffixSize-2*digestHalf, 0)]
}
