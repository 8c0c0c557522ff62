package memcache

// An operation is what a binary request asks for. Several opcodes may share one.
type operation uint8

const (
	opUnknown operation = iota
	opGet
	opGetAndTouch
	opTouch
	opSet
	opAdd
	opReplace
	opAppend
	opPrepend
	opDelete
	opIncrement
	opDecrement
	opFlush
	opStat
	opNoOp
	opVersion
	opQuit
	opMechanisms
	opLogIn
)

// opcode is a row of the binary protocol's table.
type opcode struct {
	operation operation
	quiet     bool // a read leaves out its miss, and any other request its success
	echoesKey bool
}

var opcodes = [256]opcode{
	0x00: {operation: opGet},
	0x09: {operation: opGet, quiet: true},
	0x0c: {operation: opGet, echoesKey: true},
	0x0d: {operation: opGet, echoesKey: true, quiet: true},
	0x1d: {operation: opGetAndTouch},
	0x1e: {operation: opGetAndTouch, quiet: true},
	0x23: {operation: opGetAndTouch, echoesKey: true},
	0x24: {operation: opGetAndTouch, echoesKey: true, quiet: true},
	0x1c: {operation: opTouch},

	0x01: {operation: opSet}, 0x11: {operation: opSet, quiet: true},
	0x02: {operation: opAdd}, 0x12: {operation: opAdd, quiet: true},
	0x03: {operation: opReplace}, 0x13: {operation: opReplace, quiet: true},
	0x04: {operation: opDelete}, 0x14: {operation: opDelete, quiet: true},
	0x05: {operation: opIncrement}, 0x15: {operation: opIncrement, quiet: true},
	0x06: {operation: opDecrement}, 0x16: {operation: opDecrement, quiet: true},
	0x07: {operation: opQuit}, 0x17: {operation: opQuit, quiet: true},
	0x08: {operation: opFlush}, 0x18: {operation: opFlush, quiet: true},
	0x0e: {operation: opAppend}, 0x19: {operation: opAppend, quiet: true},
	0x0f: {operation: opPrepend}, 0x1a: {operation: opPrepend, quiet: true},

	0x0a: {operation: opNoOp},
	0x0b: {operation: opVersion},
	0x10: {operation: opStat},

	0x20: {operation: opMechanisms},
	0x21: {operation: opLogIn},
	0x22: {operation: opLogIn}, // a further step, which PLAIN takes as a first
}

func (op operation) reads() bool  { return op == opGet || op == opGetAndTouch }
func (op operation) stores() bool { return op >= opSet && op <= opPrepend }

// fits reports whether a request has the parts that its operation takes.
func (op operation) fits(extras, key, value int) bool {
	switch op {
	case opGet, opDelete:
		return extras == 0 && key > 0 && value == 0
	case opGetAndTouch, opTouch:
		return extras == 4 && key > 0 && value == 0
	case opSet, opAdd, opReplace:
		return extras == 8 && key > 0
	case opAppend, opPrepend, opLogIn:
		return extras == 0 && key > 0
	case opIncrement, opDecrement:
		return extras == 20 && key > 0 && value == 0
	case opFlush:
		return (extras == 0 || extras == 4) && key == 0 && value == 0
	case opStat:
		return extras == 0 && value == 0
	}
	return extras == 0 && key == 0 && value == 0
}

// A status says how a binary request ended.
type status uint16

const (
	statusOK         status = 0x00
	statusNotFound   status = 0x01
	statusExists     status = 0x02
	statusTooLarge   status = 0x03
	statusInvalid    status = 0x04
	statusNotStored  status = 0x05
	statusNotNumeric status = 0x06
	statusDenied     status = 0x20
	statusUnknown    status = 0x81
	statusNoMemory   status = 0x82
	statusTemporary  status = 0x86
)

// String gives memcached's own words for a failure.
func (s status) String() string {
	switch s {
	case statusNotFound:
		return "Not found"
	case statusExists:
		return "Data exists for key."
	case statusTooLarge:
		return "Too large."
	case statusNotStored:
		return "Not stored."
	case statusNotNumeric:
		return "Non-numeric server-side value for incr or decr"
	case statusDenied:
		return "Auth failure."
	case statusUnknown:
		return "Unknown command"
	case statusNoMemory:
		return "Out of memory"
	}
	return "Invalid arguments"
}

// IsQuiet reports whether a binary request draws no response when it goes as usual.
func IsQuiet(opcode byte) bool { return opcodes[opcode].quiet }
