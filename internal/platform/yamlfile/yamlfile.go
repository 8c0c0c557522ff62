// Package yamlfile decodes YAML or JSON strictly into structs, with errors that
// give a line and a cause.
//
// A field's tags say everything about its key:
//
//	yaml:"name"       the key; fields without one are left alone
//	required:"true"   the key must be there
//	notnull:"true"    the key may be absent, but not there with no value
//	default:"1s"      the value when the key is absent or null
//	min:"1" max:"9"   bounds on a number, duration or size
//	oneof:"a b"       the choices for a string, matched in any letter case
//	unit:"bytes"      an integer that may be written as 64MiB
//
// Fields may be strings, booleans, integers, time.Durations, structs, pointers,
// slices and maps with string keys. An embedded struct lends its keys. Checks
// that tags cannot express get their line from a Position.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"regexp"
	"sort"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxSize is the longest document in bytes; it fits in one etcd request.
const MaxSize = 1 << 20

// Error is a fault in a document.
type Error struct {
	Line  int    // from 1
	Path  string // such as pools.main.servers[0]; may be empty
	Cause string
}

func (e *Error) Error() string {
	if e.Path == "" {
		return fmt.Sprintf("line %d: %s", e.Line, e.Cause)
	}
	return fmt.Sprintf("line %d: %s: %s", e.Line, e.Path, e.Cause)
}

// ReadFile is Read for a file.
func ReadFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return Read(file)
}

// Read returns a document as UTF-8 with no byte order mark, whichever it has. It
// stops as soon as the document is too long for Decode.
func Read(r io.Reader) ([]byte, error) {
	return io.ReadAll(io.LimitReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop)), MaxSize+1))
}

// Decode fills the struct out from data and returns the document's root.
// Every error is an *Error.
func Decode[T any](data []byte, out *T) (Position, error) {
	if len(data) > MaxSize {
		return Position{}, &Error{Line: 1, Cause: "the document is larger than 1 MiB"}
	}
	documents, err := parse(data)
	switch {
	case err != nil:
		return Position{}, syntaxError(data, err)
	case len(documents) == 0:
		return Position{}, &Error{Line: 1, Cause: "the document is empty"}
	case len(documents) > 1:
		return Position{}, &Error{Line: documents[1].Line, Cause: "a second document starts here; keep only one"}
	}
	node, err := new(expander).expand(documents[0], 0)
	if err != nil {
		return Position{}, err
	}
	root := Position{node: node, line: node.Line}
	return root, decode(root, reflect.ValueOf(out).Elem(), "")
}

// parse returns the first two documents that hold anything.
func parse(data []byte) ([]*yaml.Node, error) {
	var documents []*yaml.Node
	decoder := yaml.NewDecoder(bytes.NewReader(data))
	for len(documents) < 2 {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if len(document.Content) > 0 && !isNull(document.Content[0]) {
			documents = append(documents, document.Content[0])
		}
	}
	return documents, nil
}

var syntaxMessage = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)

// pasteMistakes are what pasting and editors do to a line, which the library's errors do
// not name. A late one can stop the parser some lines further on.
var pasteMistakes = []struct {
	pattern *regexp.Regexp
	late    bool
	cause   string
}{
	{regexp.MustCompile(`^ *\t`), false, "YAML is indented with spaces, not tabs"},
	{regexp.MustCompile("^ *```"), false, "remove the Markdown code fence"},
	{regexp.MustCompile(`^[ -]*([\w-]+:)?\x{A0}`), true, "replace the no-break space (U+00A0) with a plain one"},
}

// syntaxError finds the line of a parser error. The library gives none for some
// faults and the start of the enclosing block for others, so this looks for the
// shortest run of lines that fails in the same way.
func syntaxError(data []byte, err error) error {
	var ends []int
	end := 0
	for line := range bytes.Lines(data) {
		end += len(line)
		ends = append(ends, end)
	}
	line := 1 + sort.Search(len(ends)-1, func(i int) bool {
		_, partial := parse(data[:ends[i]])
		return partial != nil && partial.Error() == err.Error()
	})
	parts := syntaxMessage.FindStringSubmatch(err.Error())
	reported, _ := strconv.Atoi(parts[1]) // zero if there is none
	line = max(line, min(reported, len(ends)))
	cause := "not valid YAML or JSON: " + parts[2]
	lines := bytes.Split(data, []byte("\n"))
	for at := min(line, len(lines)); at > 0; at-- {
		for _, mistake := range pasteMistakes {
			if (at == line || mistake.late) && mistake.pattern.Match(lines[at-1]) {
				return &Error{Line: at, Cause: "not valid YAML or JSON: " + mistake.cause}
			}
		}
	}
	return &Error{Line: line, Cause: strings.ToValidUTF8(cause, "?")}
}

func isNull(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}
