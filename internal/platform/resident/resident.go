// Package resident gives back the memory that only starting up, or a burst, needed.
package resident

import "runtime/debug"

// Shed returns free heap to the system, and lets go of the pages of the program's
// own file. Starting up touches most of those once: every package's init, the
// command line, the parsers of settings. The rest come back from the page cache as
// they are used.
func Shed() {
	debug.FreeOSMemory()
	shedProgram()
}
