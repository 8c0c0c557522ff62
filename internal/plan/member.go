package plan

import (
	"fmt"

	"github.com/cacheproxy/cacheproxy/internal/routing"
)

// A Member is one proxy's record, kept under its lease.
type Member struct {
	// ID is unique to one run of one process.
	ID    string `json:"id"`
	Host  string `json:"host"`
	Admin string `json:"admin"`
	// Seat names something that only one live process can hold. A proxy that
	// finds its own seat in another record knows that record's owner is dead.
	Seat string `json:"seat,omitempty"`

	// Needs lists the pools that the proxy's listeners lead to.
	Needs []Need `json:"needs"`
	// Drained is the newest plan that the proxy routes by with nothing admitted
	// under an older one still in flight.
	Drained Generation `json:"drained"`
}

// A Need is a pool that a listener cannot work without.
type Need struct {
	Pool     string `json:"pool"`
	Protocol string `json:"protocol"`
}

// Check returns an error unless table has the pool, with the right protocol.
func (n Need) Check(table *routing.Table) error {
	pool := table.Pool(n.Pool)
	if pool == nil {
		return fmt.Errorf("a %s listener needs pool %q, which the document does not define", n.Protocol, n.Pool)
	}
	if got := fmt.Sprint(pool.Protocol); got != n.Protocol {
		return fmt.Errorf("a %s listener needs pool %q, which the document makes a %s pool", n.Protocol, n.Pool, got)
	}
	return nil
}
