package chaos

import (
	"bufio"
	"errors"
	"strings"
	"testing"

	"github.com/cacheproxy/cacheproxy/test/history"
)

func TestAnEmptyValueOrOtherFlagsAreAMisfit(t *testing.T) {
	for reply, fits := range map[string]bool{
		"VALUE k 0 1\r\nx\r\nEND\r\n":         true,
		"VALUE k 0 0\r\n\r\nEND\r\n":          false,
		"VALUE k 7 1\r\nx\r\nEND\r\n":         false,
		"VALUE k 4054639617 0\r\n\r\nEND\r\n": false, // a placeholder
	} {
		c := &client{reader: bufio.NewReader(strings.NewReader(reply))}
		if err := c.receiveMemcached(request{did(history.Read, "k", "", 1)}); errors.As(err, new(misfit)) == fits {
			t.Errorf("%q gave error %v", reply, err)
		}
	}
}
