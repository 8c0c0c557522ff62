// Package credentials keeps the certificates and passwords that settings name,
// and follows their files. The files belong to the host, so the process has one
// set of them. No error or log line holds their contents.
package credentials

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/filewatch"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

const (
	maxFileSize = 4 << 20
	// maxSources counts all that a process has used since it started.
	maxSources = 16384
)

// A Source is a value made from files.
type Source[T any] struct {
	paths []string // an empty one stands for a file that is not set
	parse func(files [][]byte) (T, error)
	// vetted are what a routing document calls the files. Each must pass Vet before each reading.
	vetted []Reference
	value  atomic.Pointer[T]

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
		r.err = cmp.Or(r.err, Vet(reference))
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

type refresher interface {
	files() []string
	refresh(log *zap.Logger) (settled bool)
}

var registry = struct {
	sync.Mutex
	directory string
	sources   map[string]refresher
	grown     wakeup.Signal // sent for each new source
}{sources: map[string]refresher{}, grown: wakeup.New()}

// SetDirectory says where relative paths start.
func SetDirectory(directory string) {
	registry.Lock()
	defer registry.Unlock()
	registry.directory = directory
}

// open returns the one source of a kind for some files, reading them the first time.
func open[T any](kind string, vetted []Reference, parse func([][]byte) (T, error), paths ...string) (*Source[T], error) {
	registry.Lock()
	defer registry.Unlock()
	for i, path := range paths {
		// Read as Vet judges it: behind a link, the kernel takes .. elsewhere.
		if paths[i] = Anchor(registry.directory, path); len(vetted) > 0 && path != "" && confinement.Load() != nil {
			paths[i] = filepath.Clean(paths[i])
		}
	}
	// A vetted source must not be found among the process's own.
	key := fmt.Sprintf("%q %v", append([]string{kind}, paths...), len(vetted) > 0)
	if source, found := registry.sources[key].(*Source[T]); found {
		return source, nil
	}
	if len(registry.sources) >= maxSources {
		return nil, fmt.Errorf("more than %d sets of credentials are in use", maxSources)
	}
	source := &Source[T]{paths: paths, parse: parse, vetted: vetted}
	if err := source.adopt(source.read()); err != nil {
		return nil, err
	}
	registry.sources[key] = source
	registry.grown.Send()
	return source, nil
}

// Anchor makes a relative path start from a directory. An empty path stays empty.
func Anchor(directory, path string) string {
	if path == "" || filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(directory, path)
}

// Watch keeps every source up to date until ctx ends.
func Watch(ctx context.Context, log *zap.Logger) {
	for ctx.Err() == nil {
		watchUntilMore(ctx, log)
	}
}

func watchUntilMore(ctx context.Context, log *zap.Logger) {
	registry.Lock()
	sources := slices.Collect(maps.Values(registry.sources))
	registry.Unlock()
	var paths []string
	for _, source := range sources {
		paths = append(paths, source.files()...)
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var ticks <-chan filewatch.Tick
	if len(paths) > 0 {
		ticks = filewatch.Ticks(ctx, paths...)
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-registry.grown:
			return
		case tick := <-ticks:
			settled := true
			for _, source := range sources {
				settled = source.refresh(log) && settled
			}
			tick <- settled
		}
	}
}
