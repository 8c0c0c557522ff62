package placement

import (
	"cmp"
	"slices"
)

// SlotCount is the number of hash slots, as in Redis Cluster.
const SlotCount = 16384

// Slot returns key's hash slot, as CLUSTER KEYSLOT does.
func Slot(key []byte) int { return int(crc16(tagged(key, '{', '}')) % SlotCount) }

// A SlotTable holds the index of each slot's server.
type SlotTable [SlotCount]uint16

// Unowned stands for no server in a SlotTable that is being built.
const Unowned = MaxServers

// DealSlots shares out the slots as a ring's arcs are.
func DealSlots(servers []Server) *SlotTable { return (*SlotTable)(deal(servers, SlotCount)) }

// Map places keys by a table in which every slot has its server.
func (t *SlotTable) Map(scheme Scheme, servers []Server) Map { return Map{scheme, t, servers} }

func (t *SlotTable) place(key []byte) int { return int(t[crc16(key)%SlotCount]) }

// EvenOut gives each server its share by weight. It takes slots only from servers
// above their quota, so none moves in vain.
func (t *SlotTable) EvenOut(servers []Server) (moved int) {
	held := make([]int, Unowned+1)
	for _, owner := range t {
		held[owner]++
	}
	quota := quotas(servers, held)
	taker := len(servers) - 1
	for slot, owner := range slices.Backward(t[:]) {
		if owner != Unowned && held[owner] <= quota[owner] {
			continue
		}
		for held[taker] >= quota[taker] {
			taker--
		}
		t[slot] = uint16(taker)
		held[owner]--
		held[taker]++
		moved++
	}
	return moved
}

// quotas rounds each server's exact share to a whole number of slots. Rounding
// up goes first to servers that have the extra slot already.
func quotas(servers []Server, held []int) []int {
	total := int64(totalWeight(servers))
	quota, claim, spare := make([]int, len(servers)), make([]int64, len(servers)), SlotCount
	for i, server := range servers {
		exact := SlotCount * int64(server.Weight)
		quota[i], claim[i] = int(exact/total), exact%total
		if spare -= quota[i]; claim[i] > 0 && held[i] > quota[i] {
			claim[i] += total
		}
	}
	order := byName(servers)
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(claim[b], claim[a]) })
	for _, i := range order[:spare] {
		quota[i]++
	}
	return quota
}

// crc16Tables[n][b] is the CRC-16/XMODEM of byte b followed by n zero bytes.
var crc16Tables = func() (tables [4][256]uint16) {
	for b := range 256 {
		crc := uint16(b) << 8
		for n := range tables {
			for range 8 {
				crc = crc<<1 ^ crc>>15*0x1021
			}
			tables[n][b] = crc
		}
	}
	return tables
}()

// crc16 takes four bytes a step, since their look-ups can run side by side.
func crc16(key []byte) (crc uint16) {
	t := &crc16Tables
	for ; len(key) >= 4; key = key[4:] {
		crc = t[3][byte(crc>>8)^key[0]] ^ t[2][byte(crc)^key[1]] ^ t[1][key[2]] ^ t[0][key[3]]
	}
	for _, b := range key {
		crc = crc<<8 ^ t[0][byte(crc>>8)^b]
	}
	return crc
}
