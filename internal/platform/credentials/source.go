// Package credentials keeps the certificates and passwords that settings name,
// and follows their files. Each member of a fleet has its own Keyring of them.
// No error or log line holds their contents.
package credentials

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"
)

const maxFileSize = 4 << 20

// A Source is a value made from files.
type Source[T any] struct {
	paths []string // an empty one stands for a file that is not set
	parse func(files [][]byte) (T, error)
	// vetted are what a routing document calls the files. Each must pass Vet before each reading.
	vetted  []Reference
	keyring *Keyring
	value   atomic.Pointer[T]

	refreshing       sync.Mutex // guards the rest
	inForce, pending reading
	reported         bool
}

// Current returns the newest good value. It takes no lock and does no I/O.
func (s *Source[T]) Current() T { return *s.value.Load() }

type reading struct {
	files [][]byte
	err   error
}

func (r reading) equal(other reading) bool {
	return slices.EqualFunc(r.files, other.files, bytes.Equal) && (r.err == nil) == (other.err == nil)
}

func (s *Source[T]) read() (r reading) {
	r.files = make([][]byte, len(s.paths))
	for _, reference := range s.vetted {
		r.err = cmp.Or(r.err, s.keyring.Vet(reference))
	}
	for i, path := range s.paths {
		if path != "" && r.err == nil {
			r.files[i], r.err = readFile(path)
		}
	}
	return r
}

func readFile(path string) ([]byte, error) {
	// Opening a pipe could block for ever.
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.Mode().IsRegular() || info.Size() > maxFileSize {
		return nil, fmt.Errorf("%s is not a regular file of up to 4 MiB", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxFileSize))
}

func (s *Source[T]) adopt(r reading) error {
	if r.err != nil {
		return r.err
	}
	value, err := s.parse(r.files)
	if err == nil {
		s.inForce = r
		s.value.Store(&value)
	}
	return err
}

// refresh takes a change once it has held for two readings, since half of a
// password being written in place is a password too.
func (s *Source[T]) refresh(log *zap.Logger) (settled bool) {
	s.refreshing.Lock()
	defer s.refreshing.Unlock()
	r := s.read()
	if !r.equal(s.pending) {
		s.pending, s.reported = r, false
		return false
	}
	if !s.reported && !r.equal(s.inForce) {
		s.reported = true
		s.reload(r, log)
	}
	return r.err == nil
}

func (s *Source[T]) reload(r reading, log *zap.Logger) {
	files := zap.Strings("files", s.files())
	if err := s.adopt(r); err != nil {
		log.Error("cannot reload credentials; the old ones stay in force", files, zap.Error(err))
	} else {
		log.Info("credentials reloaded", files)
	}
}

func (s *Source[T]) files() []string {
	return slices.DeleteFunc(slices.Clone(s.paths), func(path string) bool { return path == "" })
}
