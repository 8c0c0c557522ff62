// Package localserver runs real servers as child processes on this machine,
// for the demo, the benchmark and the tests.
//
//	port, err := localserver.ReservePort()
//	redis, err := localserver.Start(localserver.Redis(port.Addr))
//	defer redis.Stop()
//
// An address is host:port or unix:/path. On Linux a server dies with the
// process that started it.
package localserver

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	startTimeout = time.Minute
	stopTimeout  = 15 * time.Second
	pollInterval = 10 * time.Millisecond
)

// spawning is held while a child is between fork and exec.
var spawning sync.Mutex

// A Spec says how to run a server.
type Spec struct {
	Program string
	Args    []string
	Env     []string // added to this process's environment
	Addr    string
	// Ready returns nil once the server answers. The default is that Addr
	// accepts a connection.
	Ready func() error
}

// A Server is a child process with a private working directory, which outlives
// Kill and Restart and is removed by Stop. Use it from one goroutine at a time.
type Server struct {
	Spec

	dir     string
	process *os.Process
	exited  chan struct{}
	exitErr error // set before exited closes
}

// Start runs a server and waits until it is ready.
func Start(spec Spec) (*Server, error) {
	path, err := Find(spec.Program)
	if err != nil {
		return nil, err
	}
	if spec.Program, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	if spec.Ready == nil {
		spec.Ready = Answers(spec.Addr, "")
	}
	dir, err := os.MkdirTemp("", "cacheproxy-"+filepath.Base(path)+"-")
	if err != nil {
		return nil, err
	}
	s := &Server{Spec: spec, dir: dir}
	if err := s.start(); err != nil {
		_ = os.RemoveAll(dir)
		return nil, err
	}
	return s, nil
}

func (s *Server) start() error {
	if err := s.spawn(); err != nil {
		return err
	}
	deadline := time.After(startTimeout)
	for {
		err := s.Ready()
		if err == nil {
			return nil
		}
		select {
		case <-s.exited:
			return fmt.Errorf("%s ended while starting (%v):\n%s", s.Program, s.exitErr, s.Log()) //nolint:errorlint // may be nil
		case <-deadline:
			s.Kill()
			return fmt.Errorf("%s not ready after %v: %w\n%s", s.Program, startTimeout, err, s.Log())
		case <-time.After(pollInterval):
		}
	}
}

func (s *Server) spawn() error {
	log, err := os.OpenFile(s.logPath(), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()

	cmd := exec.Command(s.Program, s.Args...)
	cmd.Dir = s.dir
	// etcd takes each ETCD_ variable for a flag: it would refuse to start, or open another etcd's data.
	inherited := slices.DeleteFunc(cmd.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "ETCD_") })
	cmd.Env = append(inherited, s.Env...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = childAttributes()

	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The parent-death signal fires when the forking thread ends, so
		// that thread is kept for as long as the child lives.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		spawning.Lock()
		err := cmd.Start()
		spawning.Unlock()
		started <- err
		if err == nil {
			s.exitErr = cmd.Wait()
			close(exited)
		}
	}()
	if err := <-started; err != nil {
		return err
	}
	s.process, s.exited = cmd.Process, exited
	return nil
}

func (s *Server) logPath() string { return filepath.Join(s.dir, "output.log") }

// Log returns all that the server has printed, across restarts.
func (s *Server) Log() string {
	log, err := os.ReadFile(s.logPath())
	if err != nil {
		return err.Error()
	}
	return string(log)
}

// Pid returns the id of the current process.
func (s *Server) Pid() int { return s.process.Pid }

// Signal sends a signal to the server.
func (s *Server) Signal(sig os.Signal) error { return s.process.Signal(sig) }

// ErrStillRunning is returned by Wait when the time is up.
var ErrStillRunning = errors.New("still running")

// Wait returns nil if the server ends with status 0 within the timeout.
func (s *Server) Wait(timeout time.Duration) error {
	select {
	case <-s.exited:
		return s.exitErr
	case <-time.After(timeout):
		return ErrStillRunning
	}
}

// Kill ends the server as a crash would, and waits until it is gone.
func (s *Server) Kill() {
	_ = s.process.Kill() // fails only if it has ended already
	<-s.exited
}

// Restart kills the server if it is running and starts it again on the same
// address and directory.
func (s *Server) Restart() error {
	s.Kill()
	return s.start()
}

// Stop asks the server to end, kills it if it does not, and removes its files.
func (s *Server) Stop() {
	_ = s.Signal(syscall.SIGTERM)
	_ = s.Signal(syscall.SIGCONT) // in case it was paused
	_ = s.Wait(stopTimeout)
	s.Kill()
	_ = os.RemoveAll(s.dir)
}
