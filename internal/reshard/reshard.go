// Package reshard moves keys to their new servers while traffic flows.
// docs/resharding.md has the behaviour.
//
// The leader (package leader) takes an edit through the phases of plan.Reshard,
// and this package is each proxy's part. Movers.Bind gives requests their stage.
// Agent runs the sweeps that the plan assigns to this proxy: a Sweep decides, with
// no I/O, and a sweeper acts. A move.Mover does what is particular to a protocol.
//
// A sweep is fenced like a request: it sends a batch only while the proxy's lease
// is good, and barriers wait for the last one.
package reshard
