package testbed

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
)

var buildDir string

// Main runs a package's tests and then removes the binary built for them.
func Main(m *testing.M) {
	var err error
	if buildDir, err = os.MkdirTemp("", "cacheproxy-build-"); err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(buildDir)
	m.Run()
}

// Binary returns the path of cacheproxy, built once per run, with the race
// detector if the tests have it. CACHEPROXY_BINARY names one to use instead.
func Binary(t testing.TB) string {
	t.Helper()
	if path := os.Getenv("CACHEPROXY_BINARY"); path != "" {
		return path
	}
	if buildDir == "" {
		t.Fatal("this package's TestMain must call testbed.Main")
	}
	path, err := build()
	must(t, err)
	return path
}

var build = sync.OnceValues(func() (string, error) {
	path := filepath.Join(buildDir, "cacheproxy")
	// Leaving out debug information halves the time to link.
	cmd := exec.Command("go", "build", fmt.Sprintf("-race=%t", RaceDetector()), "-buildvcs=false", "-ldflags=-w",
		"-o", path, "github.com/cacheproxy/cacheproxy/cmd/cacheproxy")
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building cacheproxy: %w\n%s", err, out)
	}
	return path, nil
})

// RaceDetector reports whether the tests were built with -race.
func RaceDetector() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}
