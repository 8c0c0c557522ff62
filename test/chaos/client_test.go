package chaos

import (
	"bufio"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/history"
)

func TestAPlaceholderIsAnEmptyValueAndOtherFlagsAMisfit(t *testing.T) {
	for reply, isEmpty := range map[string]bool{
		"VALUE k 4054639617 0\r\n\r\nEND\r\n":  true,
		"VALUE k 4054639617 1\r\nx\r\nEND\r\n": false,
		"VALUE k 7 0\r\n\r\nEND\r\n":           false,
	} {
		c, read := &client{reader: bufio.NewReader(strings.NewReader(reply))}, request{did(history.Read, "k", "", 1)}
		if err := c.receiveMemcached(read); (err == nil) != isEmpty || read[0].empty != isEmpty {
			t.Errorf("%q gave error %v, empty %t", reply, err, read[0].empty)
		}
	}
}
