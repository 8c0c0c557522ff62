package e2e

import (
	"fmt"
	"testing"
)

func TestTheFenceCoversANamespacesDelete(t *testing.T) {
	forEachValueStore(t, func(_ *testing.T, s valueStore) {
		settings := []string{fleetNamespaces, "stampede: {fence: 1m, lease: 1m}"}
		reader, writer := s.dial(s.proxy(settings...).Addr("main")), s.dial(s.proxy(settings...).Addr("main"))
		// In the second round, another key has made the new version before the late set comes.
		for round := range 2 {
			name := fmt.Sprintf("user:%d:", round)
			reader.want(name+"late", noValue)
			reader.want(name+"filled", noValue)
			reader.set(name+"filled", "old")
			writer.want(name+"filled", "old")
			if writer.delete(name); round == 1 {
				writer.set(name+"other", "v")
				reader.want(name+"other", "v")
			}
			reader.set(name+"late", "old")
			for _, key := range []string{name + "late", name + "filled"} {
				writer.want(key, noValue)
				writer.set(key, "new")
				reader.want(key, "new")
			}
		}
	})
}
