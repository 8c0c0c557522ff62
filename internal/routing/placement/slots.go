package routing

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// SlotCount is the number of hash slots, as in Redis Cluster.
const SlotCount = 16384

// Slot returns key's hash slot, as CLUSTER KEYSLOT does.
func Slot(key []byte) int { return int(crc16(tagged(key, '{', '}')) % SlotCount) }

// slotTable holds the index of each slot's server.
type slotTable [SlotCount]uint16

func (t *slotTable) place(key []byte) int { return int(t[crc16(key)%SlotCount]) }

// unowned stands for no server in a table that is being built.
const unowned = maxServers

// claimSlots returns the owners that the servers spell out, gaps and all.
func claimSlots(servers []serverSpec, list yamlfile.Position) ([]uint16, error) {
	table := slices.Repeat([]uint16{unowned}, SlotCount)
	for i, server := range servers {
		at := list.Index(i).Key("slots")
		if server.Slots == nil {
			return nil, at.Errorf(`give slots to every server or to none; "" leaves this one empty`)
		}
		if strings.TrimSpace(*server.Slots) == "" {
			continue
		}
		for text := range strings.SplitSeq(*server.Slots, ",") {
			first, last, err := parseSlotRange(text)
			if err != nil {
				return nil, at.Errorf("%v", err)
			}
			for slot := first; slot <= last; slot++ {
				if owner := table[slot]; owner != unowned {
					return nil, at.Errorf("slot %d already belongs to %s", slot, servers[owner].Address)
				}
				table[slot] = uint16(i)
			}
		}
	}
	return table, nil
}

// assignSlots builds the table that the servers spell out.
func assignSlots(servers []serverSpec, list yamlfile.Position) (*slotTable, error) {
	table, err := claimSlots(servers, list)
	if err != nil {
		return nil, err
	}
	if first := slices.Index(table, unowned); first >= 0 {
		last := first
		for last+1 < SlotCount && table[last+1] == unowned {
			last++
		}
		return nil, list.Errorf("no server has slots %d-%d", first, last)
	}
	return (*slotTable)(table), nil
}

func parseSlotRange(text string) (first, last int, err error) {
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	first, firstErr := strconv.Atoi(strings.TrimSpace(from))
	last, lastErr := strconv.Atoi(strings.TrimSpace(to))
	if firstErr != nil || lastErr != nil || first > last || last >= SlotCount {
		return 0, 0, fmt.Errorf("%.32q is not a slot or a rising range within 0-%d", text, SlotCount-1)
	}
	return first, last, nil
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
