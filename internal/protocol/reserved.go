package protocol

// ReservedPrefix starts the name of every key that the proxy keeps on backends
// for itself. Clients can neither use nor see such keys.
const ReservedPrefix = "__cacheproxy:"

// IsReserved reports whether key is one of the proxy's own.
func IsReserved(key []byte) bool {
	return len(key) >= len(ReservedPrefix) && string(key[:len(ReservedPrefix)]) == ReservedPrefix
}
