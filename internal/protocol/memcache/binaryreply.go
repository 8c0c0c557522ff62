package memcache

import (
	"bytes"
	"encoding/binary"
)

// A Ticket is what the response to a binary request needs of that request.
type Ticket struct {
	Opcode byte
	Opaque uint32
	Echo   []byte // as in protocol.Request
}

// Respond takes the text reply to the ticket's request, or its key's item. The response
// is head, which is appended to dst, and then value, which is part of reply. Both are
// empty if the request was quiet and went as usual.
func (t *Ticket) Respond(dst, reply []byte) (head, value []byte) {
	code := opcodes[t.Opcode]
	item, failure, words := readReply(code.operation, reply)
	if failure != statusOK {
		return t.appendFailure(dst, code, failure, words), nil
	}
	switch op := code.operation; {
	case op.reads(), op == opTouch:
		dst = t.appendHeader(dst, statusOK, 4, len(t.Echo), len(item.Value), item.CAS)
		return append(binary.BigEndian.AppendUint32(dst, uint32(item.Flags)), t.Echo...), item.Value
	case code.quiet:
		return dst, nil
	case op == opIncrement, op == opDecrement:
		count, _, _ := parseDigits(item.Value)
		return binary.BigEndian.AppendUint64(t.appendHeader(dst, statusOK, 0, 0, 8, item.CAS), count), nil
	case op == opStat:
		return t.appendStatistics(dst, reply), nil
	case op == opLogIn:
		const welcome = "Authenticated"
		return append(t.appendHeader(dst, statusOK, 0, 0, len(welcome), 0), welcome...), nil
	}
	return t.appendHeader(dst, statusOK, 0, 0, len(item.Value), item.CAS), item.Value
}

func (t *Ticket) appendHeader(dst []byte, s status, extras, key, value int, token uint64) []byte {
	dst = append(dst, responseMagic, t.Opcode, byte(key>>8), byte(key), byte(extras), 0, byte(s>>8), byte(s))
	dst = binary.BigEndian.AppendUint32(dst, uint32(extras+key+value))
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint32(dst, t.Opaque), token)
}

// appendFailure uses memcached's words unless it is given others.
func (t *Ticket) appendFailure(dst []byte, code opcode, failure status, words []byte) []byte {
	missed := failure == statusNotFound && code.operation.reads()
	switch {
	case missed && code.quiet:
		return dst
	case missed && code.echoesKey:
		return append(t.appendHeader(dst, failure, 0, len(t.Echo), 0, 0), t.Echo...)
	case words == nil:
		return append(t.appendHeader(dst, failure, 0, 0, len(failure.String()), 0), failure.String()...)
	}
	return append(t.appendHeader(dst, failure, 0, 0, len(words), 0), words...)
}

// appendStatistics appends a response for each, and an empty one to end them.
func (t *Ticket) appendStatistics(dst, reply []byte) []byte {
	for line := range bytes.SplitSeq(reply, []byte(crlf)) {
		if line, isStat := bytes.CutPrefix(line, []byte("STAT ")); isStat {
			name, value, _ := bytes.Cut(line, []byte(" "))
			dst = append(append(t.appendHeader(dst, statusOK, 0, len(name), len(value), 0), name...), value...)
		}
	}
	return t.appendHeader(dst, statusOK, 0, 0, 0, 0)
}

// readReply returns what a reply holds, or else its failure and perhaps words for that.
func readReply(op operation, reply []byte) (item MetaItem, failure status, words []byte) {
	ok := true
	switch {
	case hasPrefix(reply, "VALUE "):
		item, ok = parseValueBlock(reply)
	case hasPrefix(reply, "HD"), hasPrefix(reply, "VA "):
		item, ok = ParseMetaItem(reply)
	case op == opStat && (hasPrefix(reply, "STAT ") || hasPrefix(reply, "END")):
	case hasPrefix(reply, "EN"), hasPrefix(reply, "NF"), hasPrefix(reply, "NS") && op == opReplace,
		hasPrefix(reply, "ERROR") && op == opStat:
		failure = statusNotFound
	case hasPrefix(reply, "EX"), hasPrefix(reply, "NS") && op == opAdd:
		failure = statusExists
	case hasPrefix(reply, "NS"):
		failure = statusNotStored
	case hasPrefix(reply, "VERSION "), hasPrefix(reply, mechanismsWord):
		_, item.Value, _ = bytes.Cut(bytes.TrimSuffix(reply, []byte(crlf)), []byte(" "))
	case hasPrefix(reply, "MN"), hasPrefix(reply, "OK"), hasPrefix(reply, "STORED"):
	default:
		failure, words = readError(reply)
	}
	if !ok {
		return item, statusTemporary, []byte("a backend holds a damaged copy of the reply")
	}
	return item, failure, words
}

// parseValueBlock reads the first item of the reply to a gets or gats.
func parseValueBlock(reply []byte) (item MetaItem, ok bool) {
	rest := reply[len("VALUE "):]
	rest = rest[max(bytes.IndexByte(rest, ' '), 0):]
	var numbers [3]uint64 // flags, size and token
	for i := 0; i < len(numbers) && hasPrefix(rest, " "); i++ {
		n, length, _ := parseDigits(rest[1:])
		numbers[i], rest = n, rest[1+length:]
	}
	const frame = len(crlf + crlf)
	if len(rest) < frame || uint64(len(rest)-frame) < numbers[1] {
		return item, false
	}
	return MetaItem{Found: true, Flags: numbers[0], Value: rest[len(crlf):][:numbers[1]], CAS: numbers[2]}, true
}

// knownErrors have a status of their own. Those that the proxy words keep their words.
var knownErrors = [...]struct {
	start      string
	status     status
	keepsWords bool
}{
	{"ERROR", statusUnknown, false},
	{string(replyBadFormat), statusInvalid, false},
	{string(replyTooLarge), statusTooLarge, false},
	{"SERVER_ERROR out of memory", statusNoMemory, false},
	{"SERVER_ERROR Out of memory", statusNoMemory, false},
	{"CLIENT_ERROR cannot increment or decrement", statusNotNumeric, false},
	{Unauthenticated, statusDenied, false},
	{WrongLogin, statusDenied, false},
	{deniedWords, statusDenied, true},
	{"CLIENT_ERROR " + flushCommand.Name, statusDenied, true},
	{"CLIENT_ERROR", statusInvalid, true},
}

func readError(reply []byte) (failure status, words []byte) {
	_, words, _ = bytes.Cut(bytes.TrimSuffix(reply, []byte(crlf)), []byte(" "))
	for _, known := range knownErrors {
		switch {
		case !hasPrefix(reply, known.start):
		case known.keepsWords:
			return known.status, words
		default:
			return known.status, nil
		}
	}
	return statusTemporary, words
}
