package resident

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"

	"golang.org/x/sys/unix"
)

// A mapping is an entry of /proc/PID/smaps.
type mapping struct {
	start, end uintptr
	file       string // its device and inode
	// pristine says that it is the file's bytes, and will stay so. A loader's relocations
	// and a debugger's breakpoints are in pages that would be lost for good.
	pristine bool
}

func shedProgram() {
	smaps, err := os.Open("/proc/self/smaps")
	if err != nil {
		return
	}
	defer smaps.Close()
	for _, m := range sheddable(smaps, reflect.ValueOf(Shed).Pointer()) {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, unix.MADV_DONTNEED) // if refused, they stay
	}
}

// sheddable returns the pristine mappings of the file that holds the address code.
func sheddable(smaps io.Reader, code uintptr) (found []mapping) {
	var all []mapping
	var program string
	var readOnly, unchanged bool
	for lines := bufio.NewScanner(smaps); lines.Scan(); {
		switch fields := strings.Fields(lines.Text()); {
		case len(fields) >= 5 && !strings.HasSuffix(fields[0], ":"):
			m := mapping{file: fields[3] + " " + fields[4]}
			_, err := fmt.Sscanf(fields[0], "%x-%x", &m.start, &m.end)
			readOnly, unchanged = err == nil && fields[4] != "0" && !strings.Contains(fields[1], "w"), false
			if all = append(all, m); m.start <= code && code < m.end {
				program = m.file
			}
		case len(fields) < 2 || len(all) == 0:
		case fields[0] == "Anonymous:":
			unchanged = fields[1] == "0"
		case fields[0] == "Swap:": // which comes later
			all[len(all)-1].pristine = readOnly && unchanged && fields[1] == "0"
		}
	}
	for _, m := range all {
		if m.pristine && m.file == program {
			found = append(found, m)
		}
	}
	return found
}
