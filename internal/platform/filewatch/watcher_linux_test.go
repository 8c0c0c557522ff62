package filewatch

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// layOut makes a volume as Kubernetes does, and a link that climbs out of another link.
// The file has a second name, so that replacing it does not delete it.
func layOut(t *testing.T) {
	t.Helper()
	t.Chdir(t.TempDir())
	err := errors.Join(os.MkdirAll("etc/app/v1", 0o700), os.MkdirAll("etc/app/v2", 0o700),
		write("etc/app/v1/file"), write("etc/app/v2/file"), write("etc/app/log"),
		os.Symlink("v1", "etc/app/..data"), os.Symlink("..data/file", "etc/app/file"),
		os.Symlink("etc/app/v2", "short"), os.Link("etc/app/v1/file", "backup"))
	if err != nil {
		t.Fatal(err)
	}
}

func write(name string) error { return os.WriteFile(name, []byte("text"), 0o600) }

func relink(target, name string) error {
	return errors.Join(os.Symlink(target, name+".new"), os.Rename(name+".new", name))
}

// reports needs no wait: inotify queues an event before the call that caused it returns.
func reports(t *testing.T, path string, change func() error) bool {
	t.Helper()
	w, err := watch([]string{path})
	if err != nil {
		t.Fatal(err)
	}
	defer w.events.Close()
	if err := change(); err != nil {
		t.Fatal(err)
	}
	queued, err := unix.IoctlGetInt(int(w.events.Fd()), unix.TIOCINQ)
	if err != nil {
		t.Fatal(err)
	}
	return queued > 0
}

func TestOnlyAChangeOnThePathIsReported(t *testing.T) {
	const file = "etc/app/v1/file"
	cases := map[string]struct {
		change   func() error
		reported bool
	}{
		"an edit in place":     {func() error { return write(file) }, true},
		"a change of mode":     {func() error { return os.Chmod(file, 0o400) }, true},
		"a removal":            {func() error { return os.Remove(file) }, true},
		"a rename away":        {func() error { return os.Rename(file, "old") }, true},
		"a rename over it":     {func() error { return os.Rename("etc/app/log", file) }, true},
		"a swapped last link":  {func() error { return relink("v2/file", "etc/app/file") }, true},
		"a swapped inner link": {func() error { return relink("v2", "etc/app/..data") }, true},
		"a renamed directory":  {func() error { return os.Rename("etc/app", "etc/old") }, true},
		"a reading":            {func() error { _, err := os.ReadFile(file); return err }, false},
		"a write beside it":    {func() error { return write("etc/app/log") }, false},
		"a new neighbour":      {func() error { return write("etc/app/v1/other") }, false},
	}
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			for _, path := range []func() string{
				func() string { return "etc/app/file" },
				func() string { return "short/../file" },
				func() string { return os.Getenv("PWD") + "/etc//app/./file" },
			} {
				layOut(t)
				if got := reports(t, path(), c.change); got != c.reported {
					t.Errorf("%s: reported is %v", path(), got)
				}
			}
		})
	}
}

func TestWhatTheKernelCannotReportIsNotWatched(t *testing.T) {
	layOut(t)
	if err := os.Symlink("loop", "loop"); err != nil {
		t.Fatal(err)
	}
	for path, want := range map[string]error{
		"missing":                     unix.ENOENT,
		"loop":                        unix.ELOOP,
		"/proc/self/stat":             errNotLocal,
		"/proc/self/cwd/etc/app/file": errNotLocal,
	} {
		if _, err := watch([]string{"etc/app/file", path}); !errors.Is(err, want) {
			t.Errorf("%s gave %v, want %v", path, err, want)
		}
	}
}
