package protocol

// An Effect is what a write does to a key, as far as a look-aside cache is concerned.
type Effect uint8

const (
	// Alters deletes the key, or changes it in a way that no reader fills a cache.
	Alters Effect = iota
	// Keeps changes at most how much longer the key lives.
	Keeps
	// Stores replaces the whole value, whatever was there.
	Stores
	// Adds stores a whole value if the key is absent. It may be taking a lock.
	Adds
)

// Fills reports whether a reader that missed may have sent the write.
func (e Effect) Fills() bool { return e == Stores || e == Adds }
