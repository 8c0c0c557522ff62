// Package failover keeps a pool serving while a server is down, and readmits the
// server with no stale value on it and the rest of its data warm.
//
// # Breakers
//
// Each proxy has a breaker for each server. A failed request only prompts probes
// on a connection of their own; the breaker opens once at least two in a row have
// failed over at least 1.5 s. A probe waits for the pool's timeout, 250 ms at the
// least. LOADING fails a probe, any other error reply passes, and a probe during
// which the proxy stalled does not count. While the breaker is open the server's
// keys fail at once, and probes back off from 50 to 500 ms. Two that pass close
// it. A server that fails again within 30 s must pass them for 0.5 s, then for
// twice as long each time, up to 16 s. In a pool that has failover or stands in
// for one, servers are also probed every 500 ms, so that idle proxies can vote.
//
// # Outages
//
// With failover set, a server whose breaker is open on more than half of the
// proxies is taken out of service, up to max_out of the pool (50%, at least one
// server; 128 in all pools) and never during a reshard. A barrier follows each step:
//
//	up ─▶ down ─▶ diverted ⇄ recovering ─▶ up
//	                 ⇅
//	                held
//
// Down and recovering refuse the server's keys, though in the first 250 ms of
// recovering a request waits, up to its timeout, for the server's return. While
// etcd is down the state stays as it is.
//
// Diverted and held serve the keys from stand-ins: the servers of the pool named
// by failover.to or, with "next", the pool's other servers, shared by weight and
// hash tag and leaving out those that are down themselves. A key starts absent
// there, so counters restart and locks are lost. It has a reserved name that
// includes a generation, and lives at most failover.ttl after its last write. If
// the routing document or the set of stand-ins changes, the outage passes through
// down to a new generation, so no earlier value is ever seen. On Redis the cap is
// a second command in the write's pipeline; if the connection breaks between the
// two, the write is an error and may leave an uncapped key. These are refused
// while diverted: scripts, transactions, blocking commands, commands that answer
// with a key's name (LMPOP, ZMPOP, XREAD, XREADGROUP), the empty key, and commands
// that cannot be split whose keys have different stand-ins.
//
// Recovery starts when at least half of the proxies reach the server, among them
// all that diverted writes. Each of those deletes from it the keys that it wrote,
// and up to 65,536 keys whose writes had an unknown outcome when it failed. If it
// fails again meanwhile, it goes back to diverted.
//
// # Losing track
//
// A proxy diverts a write only once the plan lists it as a writer, for which its
// first write waits, and it remembers the key before sending. It remembers up to
// failover.max_keys (a million) keys or 64 MiB of them for each server; a key
// counts once for each event loop that wrote it. A proxy that stops cleanly hands
// its keys to the plan, which has room for 96 KiB of them, compressed.
//
// The fleet has lost track if a writer overflows, or leaves without handing over.
// Under on_lost_track: flush the server is then emptied before it returns (FLUSHDB
// or flush_all). Under hold it stays out until the writer comes back, or until the
// operator has it flushed or released. A release deletes the keys that are still
// known; the others may read as their old values. A proxy on a routing file keeps
// the plan in memory, so restarting it during an outage amounts to a release with
// no key known.
//
// # Hot keys
//
// Writes clear copies wherever the owner's keys go. Copies on a server that is out
// are not read. They and the copies of its keys get new names before it returns.
// A pause too short to take a server out can still cost it an invalidation, and
// then the bound on a copy's staleness applies.
//
// # Parts
//
// The leader's side is a pure step in package leader. Health and Tracker, with its
// stage, make a proxy's decisions without I/O, and Agent does the I/O for them.
package failover
