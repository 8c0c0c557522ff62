package resp

import (
	"testing"

	"github.com/cacheproxy/cacheproxy/internal/protocol"
)

// A script can put anything in a reply, which must still be one reply afterwards.
func FuzzRestoreNames(f *testing.F) {
	const stored = "k~cacheproxy:AAAAAAAAAAAA@@@@"
	f.Add([]byte("*3\r\n$29\r\n" + stored + "\r\n-ERR '" + stored + "' k~cacheproxy:A\r\n$-1\r\n"))
	f.Add([]byte("%1\r\n$29\r\n" + stored + "\r\n$35\r\n$1\r\n" + stored + "\r\n\r\n"))
	isWhole := func(reply []byte) bool {
		n, done, err := new(Codec).Scan(&protocol.Exchange{}, reply)
		return err == nil && done && n == len(reply)
	}
	f.Fuzz(func(t *testing.T, reply []byte) {
		if !isWhole(reply) {
			return
		}
		restored := RestoreNames(reply, func([]byte) bool { return true })
		if !isWhole(restored) || len(restored) > len(reply) {
			t.Errorf("%q became %q", reply, restored)
		}
	})
}
