package mcrouter

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tailscale/hujson"

	"github.com/cacheproxy/cacheproxy/internal/platform/yamlfile"
)

// maxDepth bounds the nesting of the file, and that of routes and pools which name each other.
const maxDepth = 100

const macroAdvice = "macros are not expanded here; ask a running mcrouter to `get __mcrouter__.preprocessed_config`, and import that"

// A value is a part of the file, with its place.
type value struct {
	kind  hujson.Kind
	text  string   // of a string, or another literal as it is spelt
	items []*value // of an array or an object
	key   string   // in its object

	line int
	path string
}

const (
	aString  hujson.Kind = '"'
	aNumber  hujson.Kind = '0'
	anArray  hujson.Kind = '['
	anObject hujson.Kind = '{'
)

var kindNames = map[hujson.Kind]string{aString: "a string", aNumber: "a number", anArray: "a list", anObject: "an object"}

var (
	syntaxMessage = regexp.MustCompile(`(?s)^hujson: line (\d+), column \d+: (.*)$`)
	plainKey      = regexp.MustCompile(`^[\w-]{1,64}$`)
)

// parse reads JSON that may have comments and trailing commas.
func parse(source []byte) (*value, error) {
	if len(source) > yamlfile.MaxSize {
		return nil, &yamlfile.Error{Line: 1, Cause: "the document is larger than 1 MiB"}
	}
	tree, err := hujson.Parse(append(slices.Clip(source), '\n')) // ends a comment on the last line
	if err != nil {
		fault := &yamlfile.Error{Line: 1, Cause: err.Error()}
		if parts := syntaxMessage.FindStringSubmatch(fault.Cause); parts != nil {
			fault.Line, _ = strconv.Atoi(parts[1])
			fault.Cause = parts[2]
		}
		fault.Cause = fmt.Sprintf("not valid JSON: %.160s", strings.ToValidUTF8(fault.Cause, "?"))
		return nil, fault
	}
	root := &value{}
	return root, (&reader{source: source, line: 1}).read(root, tree, 0)
}

// A reader visits values in the order of the source, counting lines as it goes.
type reader struct {
	source       []byte
	offset, line int
}

func (r *reader) read(v *value, from hujson.Value, depth int) error {
	r.line += bytes.Count(r.source[r.offset:from.StartOffset], []byte("\n"))
	r.offset, v.line, v.kind = from.StartOffset, r.line, from.Value.Kind()
	if depth > maxDepth {
		return &yamlfile.Error{Line: v.line, Cause: fmt.Sprintf("nested more than %d deep", maxDepth)}
	}
	switch from := from.Value.(type) {
	case hujson.Literal:
		v.text = from.String()
		return v.checkText(from)
	case *hujson.Array:
		for i, element := range from.Elements {
			v.items = append(v.items, &value{path: fmt.Sprintf("%s[%d]", v.path, i)})
			if err := r.read(v.items[i], element, depth+1); err != nil {
				return err
			}
		}
	case *hujson.Object:
		seen := map[string]bool{}
		for _, member := range from.Members {
			name := &value{path: v.path}
			if err := r.read(name, member.Name, depth); err != nil {
				return err
			}
			item := &value{key: name.text, path: name.text}
			if !plainKey.MatchString(item.key) {
				item.path = quote(item.key)
			}
			item.path = strings.TrimPrefix(v.path+"."+item.path, ".")
			if item.line = name.line; seen[item.key] {
				return item.errorf("is given twice")
			} else if depth == 0 && item.key == "macros" {
				return item.errorf(macroAdvice)
			} else if err := r.read(item, member.Value, depth+1); err != nil {
				return err
			}
			seen[item.key], v.items = true, append(v.items, item)
		}
	}
	return nil
}

// checkText refuses a string that mcrouter would not take as it stands.
func (v *value) checkText(spelt hujson.Literal) error {
	switch {
	case !utf8.Valid(spelt):
		return v.errorf("is not UTF-8")
	case strings.HasPrefix(v.text, "@") || strings.ContainsAny(v.text, `%\`):
		return v.errorf("%s is in the syntax of mcrouter's macros; %s", quote(v.text), macroAdvice)
	}
	return nil
}

func quote(text string) string { return fmt.Sprintf("%.64q", text) }

func (v *value) remark(format string, args ...any) *yamlfile.Error {
	return &yamlfile.Error{Line: v.line, Path: v.path, Cause: fmt.Sprintf(format, args...)}
}

func (v *value) errorf(format string, args ...any) error { return v.remark(format, args...) }

func (v *value) is(kind hujson.Kind) bool { return v != nil && v.kind == kind }

// get returns an object's member, or nil.
func (v *value) get(key string) *value {
	if v.is(anObject) {
		if i := slices.IndexFunc(v.items, func(item *value) bool { return item.key == key }); i >= 0 {
			return v.items[i]
		}
	}
	return nil
}

// list returns the items of a value that may be absent.
func (v *value) list() []*value {
	if v == nil {
		return nil
	}
	return v.items
}

// The rest take an absent value for a sound one.

func (v *value) expect(kind hujson.Kind) error {
	if v != nil && v.kind != kind {
		return v.errorf("must be %s", kindNames[kind])
	}
	return nil
}

func (v *value) textOr(absent string) (string, error) {
	if v == nil {
		return absent, nil
	}
	return v.text, v.expect(aString)
}

func (v *value) flag() (bool, error) {
	if v != nil && !v.is('t') && !v.is('f') {
		return false, v.errorf("must be true or false")
	}
	return v.is('t'), nil
}

func (v *value) numberOr(absent, least, most int) (int, error) {
	if v == nil {
		return absent, nil
	}
	n, err := strconv.Atoi(v.text)
	if err != nil || n < least || n > most {
		return 0, v.errorf("must be a whole number from %d to %d", least, most)
	}
	return n, nil
}

// equal reports whether two values say the same, in the same order.
func (v *value) equal(other *value) bool {
	return v.kind == other.kind && v.text == other.text &&
		slices.EqualFunc(v.items, other.items, func(a, b *value) bool { return a.key == b.key && a.equal(b) })
}
