package yamlfile

import (
	"fmt"
	"iter"
	"regexp"

	"go.yaml.in/yaml/v3"
)

// Position is a place in a decoded document. A place that the document leaves
// out is still a Position, with the line of the nearest thing that encloses it.
type Position struct {
	node *yaml.Node // nil if left out
	line int
	path string
}

// Key is the position of a mapping's entry.
func (p Position) Key(name string) Position {
	if p.is(yaml.MappingNode) {
		for key, value := range pairs(p.node) {
			if key.Value == name {
				return p.entry(key, value)
			}
		}
	}
	return p.entry(&yaml.Node{Value: name, Line: p.line}, nil)
}

// Index is the position of a list's item.
func (p Position) Index(i int) Position {
	item := Position{line: p.line, path: fmt.Sprintf("%s[%d]", p.path, i)}
	if p.is(yaml.SequenceNode) && i < len(p.node.Content) {
		item.node = p.node.Content[i]
		item.line = item.node.Line
	}
	return item
}

// Keys returns those of a mapping, even if their values are null.
func (p Position) Keys() (names []string) {
	if p.is(yaml.MappingNode) {
		for key := range pairs(p.node) {
			names = append(names, key.Value)
		}
	}
	return names
}

// Items returns those of a list.
func (p Position) Items() (items []Position) {
	if p.is(yaml.SequenceNode) {
		for i := range p.node.Content {
			items = append(items, p.Index(i))
		}
	}
	return items
}

// Text returns a scalar as it is written, and is empty for anything else.
func (p Position) Text() string {
	if !p.is(yaml.ScalarNode) {
		return ""
	}
	return p.node.Value
}

// Present reports whether the document gives a value other than null here.
func (p Position) Present() bool { return p.node != nil && !isNull(p.node) }

// Errorf returns an *Error at this position.
func (p Position) Errorf(format string, args ...any) error { return p.Remark(format, args...) }

// Remark is Errorf for something that is worth a line of output, but is no fault.
func (p Position) Remark(format string, args ...any) *Error {
	return &Error{Line: p.line, Path: p.path, Cause: fmt.Sprintf(format, args...)}
}

func (p Position) is(kind yaml.Kind) bool { return p.Present() && p.node.Kind == kind }

var plainKey = regexp.MustCompile(`^[\w-]{1,64}$`)

func (p Position) entry(key, value *yaml.Node) Position {
	path := key.Value
	if !plainKey.MatchString(path) {
		path = quote(path)
	}
	if p.path != "" {
		path = p.path + "." + path
	}
	return Position{node: value, line: key.Line, path: path}
}

func pairs(mapping *yaml.Node) iter.Seq2[*yaml.Node, *yaml.Node] {
	return func(yield func(key, value *yaml.Node) bool) {
		for i := 0; i+1 < len(mapping.Content); i += 2 {
			if !yield(mapping.Content[i], mapping.Content[i+1]) {
				return
			}
		}
	}
}

// quote makes a user's text short and safe to print.
func quote(text string) string { return fmt.Sprintf("%.64q", text) }
