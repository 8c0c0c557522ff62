package leader

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// forbiddenSecret says which file or variable of the newest document a member would
// refuse to read. That only spares the fleet a table that cannot work: each proxy
// guards its own secrets. What is in force already is no ground for a veto, so a
// misconfigured newcomer blocks nothing.
func forbiddenSecret(in *Input) error {
	inForce := map[credentials.Reference]bool{}
	if in.InForce.Table != nil {
		_ = in.InForce.Table.CheckSecrets(func(r credentials.Reference) error { inForce[r] = true; return nil })
	}
	return in.Newest.Table.CheckSecrets(func(r credentials.Reference) error {
		if inForce[r] {
			return nil
		}
		for i := range in.Members {
			if member := &in.Members[i]; member.Secrets != nil {
				if err := member.Secrets.Lists(r); err != nil {
					return fmt.Errorf("on proxy %s, %w", member.ID, err)
				}
			}
		}
		if in.Vet != nil {
			return in.Vet(r)
		}
		return nil
	})
}
