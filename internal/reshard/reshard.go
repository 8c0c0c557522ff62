// Package reshard moves keys to their new servers while traffic flows. The leader
// (package leader) takes an edit through the phases of plan.Reshard; this package
// is each proxy's part, and a move.Mover does what is particular to a protocol.
//
// # Which edits move keys
//
// One that gives some key another server, as seen from the pools that listeners
// lead to. Any other is adopted at once. A name that stays in its pool is the
// same server at any address, and so is an address under another name or in
// another pool. The pool that gets the keys decides, by three settings:
//
//	reshard       move (default with etcd) or swap (default with a routing file)
//	strays        refuse (default for Redis) or delete (default for memcached)
//	reshard_rate  keys moved or deleted a second, 20000 by default; looking at a
//	              key counts a tenth, and the lowest rate of an edit's pools applies
//
// An edit is rejected, and the old table stays, if a destination holds strays under
// refuse or fails for 10 s before the switch; if a stored key would have two
// destinations, or keys of one name could collide; if two addresses lead to one
// server; or if the two documents together exceed 1280 KiB. A later edit waits its
// turn, and so does one that would disturb a server that is out of service, unless
// it removes that server.
//
// # Guarantees
//
// No read is stale, in any phase, whichever proxy dies. Unless a server fails no key
// is cold or lost, and each keeps its TTL and flags. Redis keys are deleted only
// once they are on their new server, or under strays: delete.
//
// Requests for moving keys wait during one barrier. If that takes over 500 ms they
// go on under the old table, and the leader tries again after 0.5 s, doubling to
// 8 s. Without a leader or etcd the wait lasts until they are back, and each such
// request fails at its timeout. Hot keys keep their copies, except that those of a
// moving key or on a leaving server go just before the switch and are made anew.
//
// One proxy sweeps, 8 servers at a time and at most 256 keys a batch, and reports
// once a second. It sends a batch only while its lease is good, and barriers wait
// for the last one. If it leaves, another starts the phase's sweep again.
//
// # Dead servers and abandoning
//
// A source that is silent for 10 s and three tries is abandoned; 3 s is enough for
// one that the edit removes and that never answered. What it had not handed over
// stays on it and reads as missing. A Redis destination that fails after the switch
// is waited for, since its keys are safe on their sources; the others' keys go on.
//
// Abandoned before the switch, a reshard leaves the old table in force and rejects
// the document. After it, the new table stays and every source is abandoned. What
// is left behind counts as strays if a later edit would hand it back.
//
// With a routing file the plan lives in the process. A restart during a move
// therefore acts like a swap.
package reshard
