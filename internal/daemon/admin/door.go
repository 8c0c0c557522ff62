package admin

import (
	"net/http"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/platform/credentials"
)

// A door decides what each reader may see. One who gives no login still gets the
// status, without key names, so that scripts and cacheproxy status need none.
type door struct {
	Options
	logins  credentials.Throttle
	started time.Time
}

func newDoor(o Options) *door { return &door{Options: o, started: time.Now()} }

// admit answers a wrong login itself, and then reports that it is not ok.
func (d *door) admit(w http.ResponseWriter, r *http.Request) (trusted, ok bool) {
	w.Header().Set("Cache-Control", "no-store")
	name, attempt, given := r.BasicAuth()
	if d.Login == nil || !given {
		return d.Trusting, true
	}
	right := d.Login.Password.Current().Matches([]byte(attempt)) && name == d.Login.Username
	select {
	case <-time.After(d.logins.Delay(r.RemoteAddr, right, time.Since(d.started))):
	case <-r.Context().Done(): // a half-close does this too, and must earn no early answer
		panic(http.ErrAbortHandler)
	}
	if !right {
		d.turnAway(w)
	}
	return right, right
}

func (d *door) turnAway(w http.ResponseWriter) {
	if d.Login == nil {
		http.Error(w, "this needs admin_login in the process file, or an admin address on loopback", http.StatusForbidden)
		return
	}
	w.Header().Set("WWW-Authenticate", `Basic realm="cacheproxy", charset="UTF-8"`)
	http.Error(w, "log in as the process file's admin_login", http.StatusUnauthorized)
}

// handler gives serve the options that hold for one reader.
func (d *door) handler(serve func(Options, http.ResponseWriter, *http.Request)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if trusted, ok := d.admit(w, r); ok {
			o := d.Options
			o.HideKeys = o.HideKeys || !trusted
			serve(o, w, r)
		}
	}
}

// private is for what cannot be shown in part.
func (d *door) private(serve http.HandlerFunc) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if trusted, ok := d.admit(w, r); trusted {
			serve(w, r)
		} else if ok {
			d.turnAway(w)
		}
	}
}

// serveLogin has a browser ask for the login, which it then sends with the page's requests.
func (d *door) serveLogin(w http.ResponseWriter, r *http.Request) {
	d.private(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "./") // relative, as the page may be behind a path prefix
		w.WriteHeader(http.StatusSeeOther)
	})(w, r)
}
