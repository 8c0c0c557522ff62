package diff

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// checkDatabases refuses the edits that would mix two databases' keys, or strand one's.
func (c *Change) checkDatabases() error {
	if !c.Old.HasDatabases() && !c.New.HasDatabases() {
		return nil
	}
	before := map[routing.Location]*routing.Pool{}
	for _, place := range c.Old.Places() {
		before[place.Location()] = place.Pool
	}
	for _, place := range c.New.Places() {
		was, is := before[place.Location()], place.Pool
		if was != nil && was.Number != is.Number && (was.Declared() == is.Declared() || c.Moves()) {
			return fmt.Errorf("database %d of %s would turn from number %d of pool %q into number %d of pool %q; "+
				"move the keys to databases that are not in use first", is.Access.Database, place.Address(), was.Number, was.Declared(), is.Number, is.Declared())
		}
	}
	for _, h := range c.homes {
		if h.to.Databases >= h.from.Databases {
			continue
		}
		for _, reached := range h.from.Reach() {
			if c.moving[reached] {
				return fmt.Errorf("the edit would move keys of pool %q, and leave those of the databases that it drops behind; "+
					"lower databases in an edit of its own", h.from.Declared())
			}
		}
	}
	return nil
}
