package admin

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// A guard decides what each reader may see. One who gives no login still gets the
// status, without key names, so that scripts and cacheproxy status need none.
type guard struct {
	Options
	logins  credentials.Throttle
	started time.Time
}

// authenticate answers a wrong login itself, and then reports that it is not ok.
func (g *guard) authenticate(w http.ResponseWriter, r *http.Request) (trusted, ok bool) {
	w.Header().Set("Cache-Control", "no-store")
	name, attempt, given := r.BasicAuth()
	if g.Login == nil || !given {
		return g.Trusting, true
	}
	right := g.Login.Password.Current().Matches([]byte(attempt)) && name == g.Login.Username
	select {
	case <-time.After(g.logins.Delay(r.RemoteAddr, right, time.Since(g.started))):
	case <-r.Context().Done(): // a half-close does this too, and must earn no early answer
		panic(http.ErrAbortHandler)
	}
	if !right {
		g.refuse(w)
	}
	return right, right
}

func (g *guard) refuse(w http.ResponseWriter) {
	if g.Login == nil {
		http.Error(w, "this needs admin_login in the process file, or an admin address on loopback", http.StatusForbidden)
		return
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="cacheproxy", charset="UTF-8"`)
	http.Error(w, "log in as the process file's admin_login", http.StatusUnauthorized)
}

// handler gives serve the options that hold for one reader.
func (g *guard) handler(serve func(Options, http.ResponseWriter, *http.Request)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if trusted, ok := g.authenticate(w, r); ok {
			o := g.Options
			o.HideKeys = o.HideKeys || !trusted
			serve(o, w, r)
		}
	}
}

// private is for what cannot be shown in part.
func (g *guard) private(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if trusted, ok := g.authenticate(w, r); trusted {
			serve(w, r)
		} else if ok {
			g.refuse(w)
		}
	}
}

// serveLogin, being private, has a browser ask for the login, which it then sends with the page's requests.
func serveLogin(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Location", "./") // relative, as the page may be behind a path prefix
	w.WriteHeader(http.StatusSeeOther)
}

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
	if s.Refill != nil {
		texts = append(texts, &s.Refill.Trouble)
	}
	for i := range s.Outages {
		texts = append(texts, &s.Outages[i].Trouble)
	}
	for i := range s.Members {
		m := &s.Members[i]
		texts = append(texts, &m.Fault, &m.FillFailure.Cause, &m.Reshard.Trouble, &m.Reshard.Refusal, &m.Replicas.Refill.Trouble)
	}
	for _, text := range texts {
		if *text != "" {
			*text = hiddenCause
		}
	}
}
