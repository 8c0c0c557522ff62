package filewatch

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	maxLinks = 40 // the kernel's own limit

	// A directory is watched for its own fate only, since a log or a database may
	// share it. That is why this is not fsnotify, which takes all of its events.
	directoryEvents = unix.IN_DONT_FOLLOW | unix.IN_MOVE_SELF | unix.IN_DELETE_SELF
	// A rename over a file changes its link count, which is an attribute.
	fileEvents = directoryEvents | unix.IN_ATTRIB | unix.IN_MODIFY

	zfsMagic = 0x2fc12fc1
)

var errNotLocal = errors.New("the file system can change without the kernel's knowledge")

// A watcher covers every directory, symlink and file on the way to some paths.
type watcher struct{ events *os.File }

// watch fails unless any change to what the paths name will be reported.
func watch(paths []string) (watcher, error) {
	// Asking first spares a file that is missing or remote an inotify instance per tick.
	for _, path := range paths {
		if err := checkLocal(path); err != nil {
			return watcher{}, err
		}
	}
	inotify, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return watcher{}, err
	}
	for _, path := range paths {
		if err := watchSteps(inotify, path); err != nil {
			_ = unix.Close(inotify)
			return watcher{}, err
		}
	}
	return watcher{os.NewFile(uintptr(inotify), "inotify")}, nil
}

// watchSteps resolves path as the kernel does. It watches each step before it
// looks into it, so no change falls between the two.
func watchSteps(inotify int, path string) error {
	directory, steps := "./", []string(nil)
	follow := func(target string) {
		if steps = append(strings.Split(target, "/"), steps...); filepath.IsAbs(target) {
			directory = "/"
		}
	}
	follow(path)
	for links := 0; len(steps) > 0; {
		name := directory + steps[0] // not cleaned: ".." is the kernel's to resolve
		steps = steps[1:]
		if err := errors.Join(checkLocal(directory), watchOne(inotify, name)); err != nil {
			return err
		}
		target, err := os.Readlink(name)
		switch {
		case errors.Is(err, unix.EINVAL): // not a symlink
			directory = name + "/"
		case err != nil:
			return err
		case links == maxLinks:
			return unix.ELOOP
		default:
			links++
			follow(target)
		}
	}
	return nil
}

func watchOne(inotify int, name string) error {
	_, err := unix.InotifyAddWatch(inotify, name, directoryEvents|unix.IN_ONLYDIR)
	if errors.Is(err, unix.ENOTDIR) {
		_, err = unix.InotifyAddWatch(inotify, name, fileEvents)
	}
	return err
}

func checkLocal(path string) error {
	var system unix.Statfs_t
	if err := unix.Statfs(path, &system); err != nil {
		return err
	}
	switch uint32(system.Type) {
	case unix.EXT4_SUPER_MAGIC, unix.XFS_SUPER_MAGIC, unix.BTRFS_SUPER_MAGIC, unix.F2FS_SUPER_MAGIC, zfsMagic,
		unix.TMPFS_MAGIC, unix.RAMFS_MAGIC, unix.OVERLAYFS_SUPER_MAGIC:
		return nil
	}
	return errNotLocal
}

// wait waits for any event since watch, for up to limit, and then ends the watcher.
func (w watcher) wait(ctx context.Context, limit time.Duration) {
	defer w.events.Close()
	_ = w.events.SetReadDeadline(time.Now().Add(limit))
	defer context.AfterFunc(ctx, func() { _ = w.events.SetReadDeadline(time.Now()) })()
	_, _ = w.events.Read(make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1))
}
