package top

import (
	"maps"
	"slices"
	"time"

	"github.com/cacheproxy/cacheproxy/internal/stage"
)

const (
	// maxValues is how many are kept, when they go down to half as many.
	maxValues = 256
	// maxFraming is about the most that a miss or a delete takes, beside its key.
	maxFraming = 48
	// valueLife is how long a value is listed after it was last seen at its size.
	valueLife = 10 * time.Minute
)

// values are the biggest seen.
type values struct {
	byKey   map[keyName]*Value
	least   int // what a new one must exceed
	expired time.Time
}

func (v *values) add(seen *stage.Sighting, now time.Time) {
	size := int(seen.Received)
	if seen.Write {
		size = max(size, int(seen.Sent))
	}
	valueless := seen.Failed || seen.Hits == 0 && size < len(seen.Key())+maxFraming
	if v.expire(now); valueless || size <= v.least {
		return
	}
	name := keyName{placeOf(seen.Pool), string(seen.Key()), seen.Cut}
	switch known := v.byKey[name]; {
	case known == nil:
		v.byKey[name] = &Value{Name: name.shown(), Bytes: size, Seen: now}
	case size >= known.Bytes-known.Bytes/8: // a read has less framing than the write had
		known.Bytes, known.Seen = max(known.Bytes, size), now
	}
	if len(v.byKey) >= maxValues {
		names := slices.SortedFunc(maps.Keys(v.byKey), func(a, b keyName) int { return v.byKey[b].Bytes - v.byKey[a].Bytes })
		v.least = v.byKey[names[maxValues/2]].Bytes
		for _, name := range names[maxValues/2:] {
			delete(v.byKey, name)
		}
	}
}

func (v *values) expire(now time.Time) {
	if now.Sub(v.expired) < periodLength {
		return
	}
	v.expired = now
	if maps.DeleteFunc(v.byKey, func(_ keyName, value *Value) bool { return now.Sub(value.Seen) > valueLife }); len(v.byKey) < maxValues/2 {
		v.least = 0
	}
}

func (v *values) list(now time.Time) (all []Value) {
	v.expire(now)
	for _, value := range v.byKey {
		all = append(all, *value)
	}
	return all
}
