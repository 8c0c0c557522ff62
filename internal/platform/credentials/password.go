package credentials

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"fmt"
	"os"
	"regexp"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// MaxPassword leaves room for a login in what a client may send before it has logged in.
const MaxPassword = 2048

// Secret says where a password is. The zero Secret stands for none.
type Secret struct {
	PasswordFile string `yaml:"password_file"`
	PasswordEnv  string `yaml:"password_env"`
}

var variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// Check wants exactly one of the two.
func (s Secret) Check(at yamlfile.Position) error {
	switch {
	case (s.PasswordFile == "") == (s.PasswordEnv == ""):
		return at.Errorf("set either password_file or password_env")
	case s.PasswordEnv != "":
		return CheckVariable(s.PasswordEnv, at.Key("password_env"))
	}
	return nil
}

// CheckVariable wants the name of an environment variable.
func CheckVariable(name string, at yamlfile.Position) error {
	if !variableName.MatchString(name) {
		return at.Errorf("must be the name of an environment variable, with no $")
	}
	return nil
}

// Open reads a password that the process file names. A file may end in a line break.
func (s Secret) Open(k *Keyring) (*Source[Password], error) { return s.open(k, nil) }

// A PoolSecret is a Secret that a routing document names.
type PoolSecret struct{ Secret }

// Open reads the password, if Vet has no objection.
func (s PoolSecret) Open(k *Keyring) (*Source[Password], error) { return s.open(k, s.References()) }

func (s Secret) open(k *Keyring, vetted []Reference) (*Source[Password], error) {
	return open(k, "password "+s.PasswordEnv, vetted, func(files [][]byte) (Password, error) {
		text, origin := files[0], "password_file "+s.PasswordFile
		if s.PasswordEnv != "" {
			text, origin = []byte(os.Getenv(s.PasswordEnv)), "environment variable "+s.PasswordEnv
		}
		text = bytes.TrimRight(bytes.TrimPrefix(text, []byte("\uFEFF")), "\r\n")
		if len(text) == 0 || len(text) > MaxPassword || bytes.ContainsAny(text, "\r\n") {
			return Password{}, fmt.Errorf("%s must hold one line of 1 to %d bytes", origin, MaxPassword)
		}
		return Password{text: string(text), digest: sha256.Sum256(text)}, nil
	}, s.PasswordFile)
}

// Password is a secret. The zero Password matches nothing.
type Password struct {
	text   string
	digest [sha256.Size]byte
}

// Reveal returns the text, to send to a server.
func (p Password) Reveal() string { return p.text }

// Matches takes a time that says nothing of the password, not even its length.
func (p Password) Matches(attempt []byte) bool {
	digest := sha256.Sum256(attempt)
	return subtle.ConstantTimeCompare(digest[:], p.digest[:]) == 1
}
