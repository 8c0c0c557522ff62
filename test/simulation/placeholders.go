package simulation

import "regexp"

// A placeholder is the empty item that a memcached move puts on a key's new server.
type placeholder struct{ key, flags string }

var (
	putsPlaceholder = regexp.MustCompile(`(?m)^ms (\w+) 0 c F(\d+) `)
	emptyValue      = regexp.MustCompile(`^VALUE (\w+) (\d+) 0(?: \d+)?\r\n\r\nEND\r\n$`)
)

// arrivesLate notes a request that reaches its server after its sender has given
// up or died. If it puts a placeholder, the server may be tidied already.
func (w *world) arrivesLate(wire []byte) {
	w.disturbMove()
	for _, match := range putsPlaceholder.FindAllSubmatch(wire, -1) {
		w.latePlaceholders[placeholder{string(match[1]), string(match[2])}] = true
	}
}

// showsLatePlaceholder reports whether a read met the one case in which
// docs/guarantees.md allows a value that nobody wrote.
func (w *world) showsLatePlaceholder(key string, reply []byte) bool {
	match := emptyValue.FindSubmatch(reply)
	return match != nil && string(match[1]) == key && w.latePlaceholders[placeholder{key, string(match[2])}]
}
