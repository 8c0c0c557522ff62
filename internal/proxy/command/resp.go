package command

import (
	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol/resp"
	"github.com/cacheproxy/cacheproxy/internal/stage"
)

// OK answers a RESP command that has nothing to say.
var OK = Reply([]byte("+OK\r\n"))

// Reply is a success.
func Reply(reply []byte) stage.Result { return stage.Result{Reply: reply} }

// Int is a RESP integer.
func Int(number int64) stage.Result { return Reply(resp.AppendInt(nil, number)) }

// Error is a RESP error, which starts with its code, such as ERR.
func Error(message string) stage.Result {
	return stage.Result{Reply: resp.AppendError(nil, message), Failed: true}
}

// Array spells a request, or a reply that lists names.
func Array[Word string | []byte](words ...Word) []byte { return resp.AppendCommand(nil, words...) }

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

// VersionOf returns the version of RESP that a client speaks.
func VersionOf(s Session) resp.Version {
	if s.Client().RESP3 {
		return 3
	}
	return 2
}

// NullArray answers a wait that timed out, and an EXEC whose watched key has changed.
func NullArray(s Session) stage.Result {
	if s.Client().RESP3 {
		return Reply([]byte("_\r\n"))
	}
	return Reply([]byte("*-1\r\n"))
}
