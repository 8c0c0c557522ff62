package resp

import "github.com/tidwall/redcon"

// AppendCommand appends words as an array of bulk strings, the form of a request.
func AppendCommand[Word string | []byte](dst []byte, words ...Word) []byte {
	dst = redcon.AppendArray(dst, len(words))
	for _, word := range words {
		dst = redcon.AppendBulk(dst, []byte(word))
	}
	return dst
}
