package admin

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
)

const hiddenCause = "hidden, since it may quote a key (see hide_keys and admin_login); see the log, or run cacheproxy status"

// aliasSecret keeps a reader from testing guesses against an alias.
var aliasSecret = []byte(rand.Text())

// alias stands for a key for as long as the process runs.
func alias(key []byte) string {
	mac := hmac.New(sha256.New, aliasSecret)
	mac.Write(key)
	return "hidden:" + hex.EncodeToString(mac.Sum(nil)[:6])
}

// hideQuotes replaces the texts that may quote the routing document, which has
// pinned keys, or a server's answer about a key.
func (s *Status) hideQuotes() {
	texts := []*string{&s.RoutingError}
	if s.Reshard != nil {
		texts = append(texts, &s.Reshard.Progress.Trouble, &s.Reshard.Progress.Refusal)
	}
	for i := range s.Outages {
		texts = append(texts, &s.Outages[i].Trouble)
	}
	for i := range s.Members {
		m := &s.Members[i]
		texts = append(texts, &m.Fault, &m.FillFailure.Cause, &m.Reshard.Trouble, &m.Reshard.Refusal)
	}
	for _, text := range texts {
		if *text != "" {
			*text = hiddenCause
		}
	}
}
