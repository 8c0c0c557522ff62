package credentials

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A Reference is a file or a variable that a routing document names.
type Reference struct {
	Key  string // such as password_file
	Name string
}

const (
	passwordFileKey = "password_file"
	passwordEnvKey  = "password_env"
	maxPath         = 4096
)

// References returns what a secret names.
func (s Secret) References() []Reference {
	return named(Reference{passwordFileKey, s.PasswordFile}, Reference{passwordEnvKey, s.PasswordEnv})
}

// References returns the files that the settings name.
func (t ClientTLS) References() []Reference {
	return named(Reference{"ca_file", t.CAFile}, Reference{"cert_file", t.CertFile}, Reference{"key_file", t.KeyFile})
}

func named(all ...Reference) []Reference {
	return slices.DeleteFunc(all, func(r Reference) bool { return r.Name == "" })
}

// An Allowlist is what a process file lets a document from etcd name, whose
// writer also chooses the servers that passwords go to. Its paths are absolute.
// The zero Allowlist allows nothing.
type Allowlist struct {
	// Directory is where relative paths start.
	Directory string `json:"directory,omitempty"`
	// Files may be directories, which allow all that is under them.
	Files     []string `json:"files,omitempty"`
	Variables []string `json:"variables,omitempty"`
	// Own are the process file and its secrets. A directory in Files does not make
	// passwords of them. TLS may use them, since it never sends a key.
	Own []string `json:"own,omitempty"`
}

// Lists judges a reference by its text, which any host can do.
func (a *Allowlist) Lists(r Reference) error {
	if r.Key == passwordEnvKey {
		if !slices.Contains(a.Variables, r.Name) {
			return r.refuse("is not listed in the process file's etcd.allow_env")
		}
		return nil
	}
	path := a.pathOf(r)
	switch {
	case len(r.Name) > maxPath:
		return r.refuse("is too long")
	case slices.Contains(a.Files, path):
	// Kubernetes keeps past and coming versions of a secret under names like ..data.
	case !slices.ContainsFunc(a.Files, func(root string) bool { return under(root, path) && !strings.Contains(path[len(root)-1:], "/..") }):
		return r.refuse("is outside " + allowedFiles)
	case r.Key == passwordFileKey && slices.Contains(a.Own, path):
		return r.refuse(ownSecret)
	}
	return nil
}

const (
	allowedFiles = "the process file's etcd.allow_files, which by default is that file's directory"
	ownSecret    = "is the process file or one of its own secrets; give the pool a file of its own"
)

// Vet also follows links on this host. It has no objection to a missing file,
// which is judged again whenever it is read.
func (a *Allowlist) Vet(r Reference) error {
	if err := a.Lists(r); err != nil || r.Key == passwordEnvKey {
		return err
	}
	path := a.pathOf(r)
	target := followLinks(path)
	switch {
	case under("/proc", target), under("/sys", target):
		return r.refuse("leads into /proc or /sys")
	case slices.Contains(a.Files, path):
	case !slices.ContainsFunc(a.Files, func(root string) bool { return under(followLinks(root), target) }):
		return r.refuse("is a link that leads outside " + allowedFiles)
	case r.Key == passwordFileKey && slices.ContainsFunc(a.Own, func(own string) bool { return sameFile(own, target) }):
		return r.refuse(ownSecret)
	}
	return nil
}

func (a *Allowlist) pathOf(r Reference) string { return filepath.Clean(Anchor(a.Directory, r.Name)) }

func (r Reference) refuse(cause string) error {
	return fmt.Errorf("%s %.200q %s", r.Key, r.Name, cause)
}

func under(root, path string) bool {
	return path == root || strings.HasPrefix(path, strings.TrimSuffix(root, "/")+"/")
}

// followLinks resolves as much of a clean path as exists.
func followLinks(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	if parent := filepath.Dir(path); parent != path {
		return filepath.Join(followLinks(parent), filepath.Base(path))
	}
	return path
}

func sameFile(a, b string) bool {
	first, err := os.Stat(a)
	second, other := os.Stat(b)
	return err == nil && other == nil && os.SameFile(first, second)
}
