package credentials

import (
	"context"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/cacheproxy/cacheproxy/internal/platform/filewatch"
	"github.com/cacheproxy/cacheproxy/internal/platform/wakeup"
)

// maxSources counts all that a Keyring has ever opened.
const maxSources = 16384

type refresher interface {
	files() []string
	refresh(log *zap.Logger) (settled bool)
}

// A Keyring holds the sources that are in use. A nil Keyring keeps and follows
// none, and lets a routing document name nothing.
type Keyring struct {
	directory string
	allowed   *Allowlist

	mu      sync.Mutex
	sources map[string]refresher
	grown   wakeup.Signal // sent for each new source
}

// NewKeyring returns a Keyring whose relative paths start from directory. With a nil
// Allowlist, routing documents are the host's own and may name anything.
func NewKeyring(directory string, allowed *Allowlist) *Keyring {
	return &Keyring{directory: directory, allowed: allowed, sources: map[string]refresher{}, grown: wakeup.New()}
}

type contextKey struct{}

// NewContext has the connections that are made under ctx take their secrets from k.
func NewContext(ctx context.Context, k *Keyring) context.Context {
	return context.WithValue(ctx, contextKey{}, k)
}

// FromContext returns the Keyring of ctx, or nil.
func FromContext(ctx context.Context) *Keyring {
	k, _ := ctx.Value(contextKey{}).(*Keyring)
	return k
}

// Vet says why k would not read what a routing document names.
func (k *Keyring) Vet(r Reference) error {
	switch {
	case k == nil:
		return new(Allowlist).Vet(r)
	case k.allowed == nil:
		return nil
	}
	return k.allowed.Vet(r)
}

// open returns the one source of a kind for some files, reading them the first time.
func open[T any](k *Keyring, kind string, vetted []Reference, parse func([][]byte) (T, error), paths ...string) (*Source[T], error) {
	if k == nil {
		k = NewKeyring("", &Allowlist{})
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for i, path := range paths {
		// Read as Vet judges it: behind a link, the kernel takes .. elsewhere.
		if paths[i] = Anchor(k.directory, path); len(vetted) > 0 && path != "" && k.allowed != nil {
			paths[i] = filepath.Clean(paths[i])
		}
	}
	// A vetted source must not be found among the process's own.
	key := fmt.Sprintf("%q %v", append([]string{kind}, paths...), len(vetted) > 0)
	if source, found := k.sources[key].(*Source[T]); found {
		return source, nil
	}
	if len(k.sources) >= maxSources {
		return nil, fmt.Errorf("more than %d sets of credentials are in use", maxSources)
	}
	source := &Source[T]{paths: paths, parse: parse, vetted: vetted, keyring: k}
	if err := source.adopt(source.read()); err != nil {
		return nil, err
	}
	k.sources[key] = source
	k.grown.Send()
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
func (k *Keyring) Watch(ctx context.Context, log *zap.Logger) {
	for ctx.Err() == nil {
		k.watchUntilMore(ctx, log)
	}
}

func (k *Keyring) watchUntilMore(ctx context.Context, log *zap.Logger) {
	k.mu.Lock()
	sources := slices.Collect(maps.Values(k.sources))
	k.mu.Unlock()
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
		case <-k.grown:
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
