package plan

// An Outage is a server that the fleet has taken out of service.
type Outage struct {
	Pool   string `json:"pool"`
	Server string `json:"server"`
}

// Changing reports whether the fleet is between two steps of the outage.
func (Outage) Changing() bool { return false }

// FailoverReport is what one proxy knows of failed servers.
type FailoverReport struct{}
