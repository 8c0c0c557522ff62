package resp

// The index is an open-addressed hash table, kept sparse so that a look-up is
// nearly always one probe. A name's first eight bytes are compared as one word.
const (
	indexBits  = 11
	indexSize  = 1 << indexBits
	prefixSize = 8
)

type indexSlot struct {
	prefix  uint64
	command *command
}

var index = buildIndex(commands)

func buildIndex(rows []command) (slots [indexSize]indexSlot) {
	for i := range rows {
		prefix, at := hashName([]byte(rows[i].Name))
		for slots[at].command != nil {
			at = (at + 1) % indexSize
		}
		slots[at] = indexSlot{prefix, &rows[i]}
	}
	return slots
}

// lookUp finds a command by its name in any letter case.
func lookUp(name []byte) *command {
	for prefix, at := hashName(name); ; at = (at + 1) % indexSize {
		slot := &index[at]
		cmd := slot.command
		if cmd == nil {
			return nil
		}
		if slot.prefix == prefix && len(cmd.Name) == len(name) && (len(name) <= prefixSize || isWord(name, cmd.Name)) {
			return cmd
		}
	}
}

func hashName(name []byte) (prefix, slot uint64) {
	for _, char := range name[:min(len(name), prefixSize)] {
		prefix = prefix<<8 | uint64(lowerCase[char])
	}
	const goldenRatio = 0x9e3779b97f4a7c15
	return prefix, (prefix + uint64(len(name))) * goldenRatio >> (64 - indexBits)
}

// isWord reports whether arg spells the lower-case word. Unlike
// bytes.EqualFold, and like Redis, it folds only ASCII.
func isWord(arg []byte, word string) bool {
	if len(arg) != len(word) {
		return false
	}
	for i, char := range arg {
		if lowerCase[char] != word[i] {
			return false
		}
	}
	return true
}

var lowerCase = func() (table [256]byte) {
	for i := range table {
		table[i] = byte(i)
		if 'A' <= i && i <= 'Z' {
			table[i] += 'a' - 'A'
		}
	}
	return table
}()
