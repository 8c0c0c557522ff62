package command

import (
	"fmt"

	"github.com/tidwall/redcon"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// OK answers a RESP command that has nothing to say.
var OK = Reply(redcon.AppendOK(nil))

// Reply is a success.
func Reply(reply []byte) stage.Result { return stage.Result{Reply: reply} }

// Int is a RESP integer.
func Int(number int64) stage.Result { return Reply(redcon.AppendInt(nil, number)) }

// Error is a RESP error, which starts with its code, such as ERR.
func Error(message string) stage.Result {
	return stage.Result{Reply: redcon.AppendError(nil, message), Failed: true}
}

// Array spells a request, or a reply that lists names.
func Array[Word string | []byte](words ...Word) []byte { return resp.AppendCommand(nil, words...) }

// AppendBulks appends each word as a string.
func AppendBulks(dst []byte, words ...string) []byte {
	for _, word := range words {
		dst = redcon.AppendBulkString(dst, word)
	}
	return dst
}

// Texts copies words.
func Texts(words [][]byte) (texts []string) {
	for _, word := range words {
		texts = append(texts, string(word))
	}
	return texts
}

// Values returns the replies, unless one of the results is a failure.
func Values(results []stage.Result) (replies []resp.Value, failure *stage.Result) {
	for i, result := range results {
		if !Succeeded(result) {
			return nil, &results[i]
		}
		replies = append(replies, result.Reply)
	}
	return replies, nil
}

// FailureOf puts an error reply to one of the proxy's own requests in words for
// the client. It returns nil for any other reply.
func FailureOf(result stage.Result, what string) *pool.Error {
	if !result.Failed {
		return result.Err
	}
	return &pool.Error{Failure: pool.Unavailable, Message: "a server refused " + what + ": " + resp.Value(result.Reply).Text()}
}

// Version is 2 or 3, and writes the types in which those versions of RESP differ.
type Version int

// VersionOf returns the one that a client speaks.
func VersionOf(s Session) Version {
	if s.Client().RESP3 {
		return 3
	}
	return 2
}

// Null is a missing string.
func (v Version) Null(dst []byte) []byte {
	if v == 3 {
		return append(dst, "_\r\n"...)
	}
	return redcon.AppendNull(dst)
}

// NullArray answers a wait that timed out, and an EXEC whose watched key has changed.
func (v Version) NullArray() stage.Result {
	if v == 3 {
		return Reply(v.Null(nil))
	}
	return Reply([]byte("*-1\r\n"))
}

// Map opens a map.
func (v Version) Map(dst []byte, pairs int) []byte {
	if v == 3 {
		return fmt.Appendf(dst, "%%%d\r\n", pairs)
	}
	return redcon.AppendArray(dst, 2*pairs)
}

// Aggregate opens a set or a push, by its RESP3 type.
func (v Version) Aggregate(dst []byte, kind byte, count int) []byte {
	if v == 3 {
		return fmt.Appendf(dst, "%c%d\r\n", kind, count)
	}
	return redcon.AppendArray(dst, count)
}

// Text is a string for people to read.
func (v Version) Text(text string) stage.Result {
	if v == 3 {
		return Reply(fmt.Appendf(nil, "=%d\r\ntxt:%s\r\n", len("txt:")+len(text), text))
	}
	return Reply(redcon.AppendBulkString(nil, text))
}
