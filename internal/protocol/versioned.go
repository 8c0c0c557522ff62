package protocol

// A key in a namespace is stored under its own name followed by VersionMark, the
// namespace's version, and padding that keeps the name in the key's Cluster slot.
// This is a stored format.
const (
	VersionMark = "~cacheproxy:"
	VersionSize = 12
	PaddingSize = 4
	// VersionSuffixSize is how much longer a stored name is than the client's.
	VersionSuffixSize = len(VersionMark) + VersionSize + PaddingSize

	// VersionRecord stands in the version's place in the name of the key that holds
	// the version. No version looks like it.
	VersionRecord = "namespace-v1"
)

// CutVersion splits a stored name. For any other key it returns the key and nil.
func CutVersion(key []byte) (base, version []byte) {
	at := len(key) - VersionSuffixSize
	if at <= 0 || string(key[at:at+len(VersionMark)]) != VersionMark {
		return key, nil
	}
	return key[:at:at], key[at+len(VersionMark) : len(key)-PaddingSize]
}

// IsVersioned reports whether key is a stored name, which no client may use.
func IsVersioned(key []byte) bool {
	_, version := CutVersion(key)
	return version != nil
}

// HoldsVersion reports whether key is the one that holds a namespace's version.
func HoldsVersion(key []byte) bool {
	_, version := CutVersion(key)
	return string(version) == VersionRecord
}
