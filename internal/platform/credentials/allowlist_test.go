package credentials

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// allowlistBed has etc/ laid out as Kubernetes mounts it, behind a link of its own.
func allowlistBed(t *testing.T) (a *Allowlist, host string) {
	host = t.TempDir()
	at := func(name string) string { return filepath.Join(host, name) }
	err := errors.Join(os.MkdirAll(at("mount/..2026"), 0o700), os.MkdirAll(at("etc-other/deep"), 0o700))
	for _, name := range []string{"mount/..2026/redis", "mount/..2026/own", "mount/plain", "etc-other/plain", "outside"} {
		err = errors.Join(err, os.WriteFile(at(name), []byte(name), 0o600))
	}
	for name, target := range map[string]string{
		"etc": "mount", "mount/..data": "..2026", "mount/redis": "..data/redis", "mount/own": "..data/own",
		"mount/escape": "../outside", "mount/away": "../etc-other/deep", "mount/own-link": "own", "mount/environ": "/proc/self/environ",
	} {
		err = errors.Join(err, os.Symlink(target, at(name)))
	}
	if err = errors.Join(err, os.Link(at("mount/..2026/own"), at("mount/own-twin"))); err != nil {
		t.Fatal(err)
	}
	return &Allowlist{Directory: at("etc"), Files: []string{at("etc")}, Variables: []string{"LISTED"}, Own: []string{at("etc/own")}}, host
}

func TestAllowlist(t *testing.T) {
	t.Parallel()
	a, host := allowlistBed(t)
	check := func(a *Allowlist, key, name, want string) {
		t.Helper()
		if err := a.Vet(Reference{key, name}); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s %s: got %v, want %q", key, name, err, want)
		}
	}
	for name, want := range map[string]string{
		"plain": "", "redis": "", "not/yet": "", host + "/etc/redis": "", "x/../redis": "",
		"../outside": "outside", host + "/etc/../outside": "outside", host + "/etc-other/plain": "outside", "../absent": "outside",
		"..data/own": "outside", "escape": "link", "away/absent": "link", "environ": "/proc",
		"own": "own secrets", "./own": "own secrets", "own-link": "own secrets", "own-twin": "own secrets",
	} {
		check(a, "password_file", name, want)
	}
	check(a, "key_file", "own", "")
	check(a, "ca_file", "escape", "link")
	check(a, "password_env", "LISTED", "")
	check(a, "password_env", "HOME", "allow_env")
	check(&Allowlist{}, "password_file", "plain", "outside")
	check(&Allowlist{Files: []string{"/"}}, "password_file", "/proc/self/cmdline", "/proc")
	a.Files = []string{host + "/etc/own"}
	check(a, "password_file", "own", "")
	check(a, "password_file", "plain", "outside")
}

func TestEachReadingIsVetted(t *testing.T) {
	a, _ := allowlistBed(t)
	k := NewKeyring("", a)
	secret := func(name string) Secret { return Secret{PasswordFile: a.Directory + "/" + name} }
	if _, err := secret("own").Open(k); err != nil {
		t.Fatal(err)
	}
	if _, err := (PoolSecret{secret("own")}).Open(k); err == nil {
		t.Error("a pool got a password that the process had open")
	}
	if _, err := (PoolTLS{ClientTLS{CAFile: a.Directory + "/escape"}}).Config(k, "host"); err == nil || !strings.Contains(err.Error(), "allow_files") {
		t.Errorf("a link out of the directory gave %v", err)
	}
	source, err := PoolSecret{secret("away/../plain")}.Open(k)
	if err != nil || source.Current().Reveal() != "mount/plain" {
		t.Fatalf("the file that was read is not the one that was judged (error: %v)", err)
	}
	if err := errors.Join(os.Remove(a.Directory+"/plain"), os.Symlink("../outside", a.Directory+"/plain")); err != nil {
		t.Fatal(err)
	}
	if source.read().err == nil {
		t.Error("a file that became a link out of the directory was read")
	}
}
