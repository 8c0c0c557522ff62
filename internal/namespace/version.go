package namespace

import (
	"bytes"
	"crypto/rand"
	"errors"
	"hash/maphash"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/pool"
	"github.com/cacheproxy/cacheproxy/internal/protocol"
	"github.com/cacheproxy/cacheproxy/internal/stage"
	"github.com/cacheproxy/cacheproxy/internal/stage/store"
)

// maxRounds bounds a lookup that loses to a delete each time it has nearly finished.
const maxRounds = 8

var (
	errContended = &pool.Error{Failure: pool.Unavailable, Message: "the key's namespace is being deleted all the time; the request was not sent"}
	errDamaged   = &pool.Error{Failure: pool.Unavailable, Message: "the version of the key's namespace is damaged; delete the namespace"}

	anyWrite = &protocol.Command{Name: "add", Traits: protocol.Write}
)

// newVersion has 60 random bits.
func newVersion() string { return rand.Text()[:protocol.VersionSize] }

func isVersion(value []byte) bool {
	return len(value) == protocol.VersionSize && !slices.ContainsFunc(value, func(b byte) bool { return (b < 'A' || b > 'Z') && (b < '2' || b > '7') })
}

// plain returns a command without the traits by which stages know a client's use of a
// cache. Nobody loads a version from a database, so it takes no lease and no fence.
func plain(command *protocol.Command) *protocol.Command {
	stripped := *command
	stripped.Traits &^= protocol.Get | protocol.Set | protocol.Delete | protocol.CacheTTL
	return &stripped
}

// A lookup finds a namespace's version, and makes one if there is none.
//
//	read ─▶ found ─▶ renew, for a write ─▶ end
//	  ▲  └▶ absent ─▶ create ────────────▶ end
//	  └── if another proxy made or deleted it meanwhile
//
// A read makes one too: its miss, the lease that it takes and the set that follows must
// all be of one stored name.
type lookup struct {
	*renamer
	lookupID
	from      *stage.Op
	key       []byte
	maxTTL    time.Duration
	iteration uint64
	rounds    int
	waiters   []func(version string, failure *stage.Result)
}

type lookupID struct {
	namespace string
	write     bool
}

// lookUp lets requests share a lookup until it is sent: an earlier reply could predate
// an acknowledged delete. A tracked client's must go on its own connection.
func (s *renamer) lookUp(op *stage.Op, namespace string, then func(version string, failure *stage.Result)) {
	id := lookupID{namespace, op.Command.Is(protocol.Write)}
	if l := s.pending[id]; l != nil && l.iteration == s.env.Iteration() && !op.Client.Tracked {
		l.waiters = append(l.waiters, then)
		return
	}
	name := []byte(namespace)
	_, rule := s.pool.Namespaces.Of(name)
	if rule == nil { // it was watched, and has since left the document
		then("", nil)
		return
	}
	l := &lookup{renamer: s, lookupID: id, from: op, key: s.pool.AppendVersionKey(nil, name), maxTTL: rule.MaxTTL, iteration: s.env.Iteration()}
	if l.waiters = append(l.waiters, then); !op.Client.Tracked {
		s.pending[id] = l
	}
	l.read()
}

// Send implements store.Sender, by way of the stages below.
func (l *lookup) Send(_ stage.Client, wire []byte, _ protocol.Shape, done stage.Done) {
	op := l.env.Derive(l.from, wire)
	op.Owner, op.Command, op.Client = l.pool.Place(l.key), plain(op.Command), stage.Client{}
	tracked := l.from.Client.Tracked && !op.Command.Is(protocol.Write)
	if tracked {
		op.Client = stage.Client{RESP3: true, Private: l.from.Client.Private}
	}
	// A near cache may lag, and a write under an old version would be lost for good.
	if tracked || l.write {
		op.Command.Traits &^= protocol.Repeatable
	}
	l.next.Handle(op, l.env.Sample(op, l.key, done))
}

func (l *lookup) read() {
	if l.rounds++; l.rounds > maxRounds {
		l.fail(store.Reply{Err: errContended})
		return
	}
	l.lookups++
	l.dialect.Get(l.key).Run(l, func(reply store.Reply) {
		if l.pending[l.lookupID] == l {
			delete(l.pending, l.lookupID)
		}
		switch {
		case reply.Outcome == store.Absent:
			l.create()
		case reply.Outcome != store.Found:
			l.fail(reply)
		case !isVersion(reply.Value):
			l.fail(store.Reply{Err: errDamaged})
		case l.write && !l.renewed.has(string(reply.Value), l.env.Now()):
			l.renew(string(reply.Value))
		default:
			l.end(string(reply.Value), nil)
		}
	})
}

// create leaves a read that cannot make a version with one that nobody has. The namespace
// was empty when it looked, and so is that.
func (l *lookup) create() {
	version, asked := newVersion(), l.env.Now()
	if !l.write && l.screenStored(l.from.Home, anyWrite, l.key) == stage.Hold {
		l.end(version, nil)
		return
	}
	l.dialect.Add(l.key, []byte(version), l.life()).Run(l, func(reply store.Reply) {
		switch {
		case reply.Outcome == store.Stored:
			l.versions++
			l.renewed.add(version, asked+l.slack())
			l.end(version, nil)
		case reply.Outcome == store.Conflict:
			l.read()
		case l.write:
			l.fail(reply)
		default:
			l.end(version, nil)
		}
	})
}

// renew has the version outlive what is about to be written under it.
//
// It is also a write to the version's key, so once it is answered no copy or replica has
// an earlier version. Without that, a reader could find this request's key under the
// earlier one, while the delete and the creation that replaced it are still under way.
func (l *lookup) renew(version string) {
	asked := l.env.Now()
	l.dialect.Touch(l.key, l.life()).Run(l, func(reply store.Reply) {
		switch reply.Outcome {
		case store.Stored:
			l.renewed.add(version, asked+l.slack())
			l.end(version, nil)
		case store.Absent:
			l.read()
		default:
			l.fail(reply)
		}
	})
}

// slack is how long one renewal lasts.
func (l *lookup) slack() time.Duration { return l.maxTTL / 8 }

// life allows for memcached's whole seconds, and for the one that a replica loses.
func (l *lookup) life() time.Duration { return l.maxTTL + l.slack() + 3*time.Second }

// fail passes on a server's own words, such as that it is full, or else the failure.
func (l *lookup) fail(reply store.Reply) {
	failure := &stage.Result{Err: errDamaged}
	if err, isFailure := errors.AsType[*pool.Error](reply.Err); isFailure {
		failure.Err = err
	} else if reply.Outcome == store.Refused && !bytes.HasPrefix(reply.Value, []byte("-WRONGTYPE")) {
		failure = &stage.Result{Reply: append(bytes.Clone(reply.Value), '\r', '\n'), Failed: true}
	}
	l.end("", failure)
}

func (l *lookup) end(version string, failure *stage.Result) {
	for _, then := range l.waiters {
		then(version, failure)
	}
}

// renewals has the versions that a loop has lately renewed. One that loses its place to
// another is only renewed again.
type renewals struct {
	entries []renewal // nil until the first
}

type renewal struct {
	version [protocol.VersionSize]byte
	until   time.Duration
}

const maxRenewals = 4096

var renewalSeed = maphash.MakeSeed()

func (r *renewals) entry(version string) *renewal {
	if r.entries == nil {
		r.entries = make([]renewal, maxRenewals)
	}
	return &r.entries[maphash.String(renewalSeed, version)%maxRenewals]
}

func (r *renewals) has(version string, now time.Duration) bool {
	entry := r.entry(version)
	return string(entry.version[:]) == version && now < entry.until
}

func (r *renewals) add(version string, until time.Duration) {
	entry := r.entry(version)
	copy(entry.version[:], version)
	entry.until = until
}
