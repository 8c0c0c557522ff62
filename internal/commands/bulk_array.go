package commands

import "github.com/tidwall/redcon"

// bulkArray spells a request, or a reply that lists names.
func bulkArray[Word string | []byte](words ...Word) []byte { return appendBulkArray(nil, words) }

func appendBulkArray[Word string | []byte](dst []byte, words []Word) []byte {
	dst = redcon.AppendArray(dst, len(words))
	for _, word := range words {
		dst = redcon.AppendBulk(dst, []byte(word))
	}
	return dst
}
