// Package scenario tests the leader, with every feature's step, by the scripts in
// testdata. They are also the shortest account of how each feature proceeds: start
// with failover.txt, hotkey.txt, replica.txt, reshard.txt and upgrade.txt.
//
// A script is a list of commands. After each, the leader runs until it has nothing
// to publish, and what changed in each plan follows "----". Members drain every plan
// at once, unless they are stalled. Bare names in a command are those of members.
//
//	apply [revision=N] [pad=KiB] [pin=N] [preview]  store the document below
//	edit [the same]                 store the last one, with each "old => new" below
//	order kind=K [server=POOL/NAME] give an operator's order
//	wait for=DURATION               let time pass
//
//	join NAMES [listen=POOLS] [level=N] [stalled] [faulty] [pad=KiB]
//	leave NAMES                     stop in good order, or be fenced
//	vanish NAMES                    lose the lease, and perhaps go on serving
//	upgrade NAMES level=N           run another release
//	stall NAMES, resume NAMES       cease to drain plans, and begin again
//	drain NAMES                     drain the published plan, though stalled
//
//	report-down NAMES server=POOL/NAME
//	report-outage NAMES [reachable] [writing] [overflowed] [cleaned[=ROUND]] [trouble=TEXT] [handoff=KiB]
//	report-load NAMES key=KEY reads=N [writes=N]
//	report-copies NAMES [stuck=PROMOTIONS] [unreachable=POOL/NAME] [applied]
//	report-sweep NAMES [id=ID] [done] [hold[=ID]] [dead=ADDRESSES] [revived=ADDRESSES] [freeze=TAG] [refusal=TEXT]
//	report-poll NAMES [reached=ADDRESSES]
//	report-fill NAMES [failure=TEXT] [final]
//	report-fold NAMES [id=ID] [done]
//	report-replicas NAMES [down=SERVERS] [reached=SERVERS] [restarted=SERVERS] [running=SERVERS]
//	report-refill NAMES [id=ID] [cleaned=SERVERS]  finish a sweep of replicas
//
//	stamps                          have the servers take stamps, so that plans have an epoch
//	fence                           raise the stamps, if the leader asks for that
//	reconnect grace=DURATION [roster=NAMES]  regain contact with etcd
//	overwrite                       put the JSON below into the published plan
//	save as=NAME, rewind to=NAME    branch the script
//
// After a deliberate change, have the scripts rewritten and read the difference:
//
//	go test ./test/scenario -rewrite
package scenario
