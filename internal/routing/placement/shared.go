package placement

import (
	"fmt"
	"runtime"
	"sync"
	"weak"
)

// built has a weak.Pointer to each ring or slot table that is in use, by what it was
// made from. One takes milliseconds to build, and most edits leave most pools' servers as they were.
var built sync.Map

func shared[T ring | ketama | SlotTable](algorithm Algorithm, hash string, servers []Server, build func() *T) *T {
	key := fmt.Sprintf("%s %s %#v", algorithm, hash, servers)
	if known, found := built.Load(key); found {
		if placer := known.(weak.Pointer[T]).Value(); placer != nil {
			return placer
		}
	}
	placer := build()
	pointer := weak.Make(placer)
	built.Store(key, pointer)
	runtime.AddCleanup(placer, func(key string) { built.CompareAndDelete(key, pointer) }, key)
	return placer
}
