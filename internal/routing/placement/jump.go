package placement

import "github.com/cespare/xxhash/v2"

// jump is Lamping and Veach's jump consistent hash, in integers. It numbers
// servers by their place in the list and never sees their names.
type jump struct{ Buckets }

func newJump(servers []Server) *jump {
	j := new(jump)
	for i, server := range servers {
		j.Add(i, server.Weight)
	}
	return j
}

func (j *jump) place(key []byte) int {
	state := xxhash.Sum64(key)
	var bucket uint64
	for next := bucket; next < j.count; {
		bucket = next
		state = state*2862933555777941757 + 1
		next = (bucket + 1) << 31 / (state>>33 + 1)
	}
	return j.owner(bucket)
}
