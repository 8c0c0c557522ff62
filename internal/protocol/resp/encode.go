package resp

import (
	"slices"
	"strconv"

	"github.com/tidwall/redcon"
)

// AppendCommand appends words as an array of bulk strings, the form of a request.
func AppendCommand[Word string | []byte](dst []byte, words ...Word) []byte {
	dst = redcon.AppendArray(dst, len(words))
	for _, word := range words {
		dst = redcon.AppendBulk(dst, []byte(word))
	}
	return dst
}

// AppendScript appends a request to run a script with EVAL or one of its kin.
func AppendScript(dst []byte, command, script string, keys [][]byte, args ...[]byte) []byte {
	head := [][]byte{[]byte(command), []byte(script), strconv.AppendInt(nil, int64(len(keys)), 10)}
	return AppendCommand(dst, slices.Concat(head, keys, args)...)
}
