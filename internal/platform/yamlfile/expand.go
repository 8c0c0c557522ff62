package yamlfile

import (
	"fmt"
	"regexp"

	"go.yaml.in/yaml/v3"
)

// Aliases can make a short document huge or endless, so these bounds apply to
// what it expands to.
const (
	maxNodes = 500_000
	maxText  = 16 * MaxSize
	maxDepth = 32
)

var curlyQuoted = regexp.MustCompile(`^[“‘„].*[”’“]$`)

// expander copies a tree, leaving no aliases, merge keys or duplicate keys.
type expander struct{ nodes, text int }

func (e *expander) expand(node *yaml.Node, depth int) (*yaml.Node, error) {
	e.nodes++
	e.text += len(node.Value)
	switch {
	case e.nodes > maxNodes || e.text > maxText:
		return nil, &Error{Line: node.Line, Cause: "the document holds too many values once its aliases are expanded"}
	case depth > maxDepth:
		return nil, &Error{Line: node.Line, Cause: fmt.Sprintf("values or aliases are nested more than %d deep", maxDepth)}
	case node.Kind == yaml.AliasNode:
		return e.expand(node.Alias, depth+1)
	case node.Kind == yaml.ScalarNode && node.Style == 0 && curlyQuoted.MatchString(node.Value):
		return nil, &Error{Line: node.Line, Cause: `curly quotes would become part of the text; use straight ones (")`}
	case node.Kind == yaml.ScalarNode:
		return node, nil
	}
	expanded := &yaml.Node{Kind: node.Kind, Line: node.Line, Content: make([]*yaml.Node, len(node.Content))}
	for i, child := range node.Content {
		var err error
		if expanded.Content[i], err = e.expand(child, depth+1); err != nil {
			return nil, err
		}
	}
	if node.Kind == yaml.MappingNode {
		return expanded, flatten(expanded)
	}
	return expanded, nil
}

// flatten refuses duplicate keys and replaces "<<" with the entries it names.
func flatten(mapping *yaml.Node) error {
	var entries, merged []*yaml.Node
	lines := make(map[string]int)
	for key, value := range pairs(mapping) {
		if key.Kind != yaml.ScalarNode {
			return &Error{Line: key.Line, Cause: "a key must be plain text"}
		}
		if first, seen := lines[key.Value]; seen {
			return &Error{Line: key.Line, Cause: fmt.Sprintf("duplicate key %s, first on line %d", quote(key.Value), first)}
		}
		lines[key.Value] = key.Line
		switch {
		case key.ShortTag() != "!!merge":
			entries = append(entries, key, value)
		case value.Kind == yaml.SequenceNode:
			merged = value.Content
		default:
			merged = []*yaml.Node{value}
		}
	}
	for _, source := range merged {
		if source.Kind != yaml.MappingNode {
			return &Error{Line: source.Line, Cause: "<< can only merge mappings"}
		}
		for key, value := range pairs(source) {
			if _, seen := lines[key.Value]; !seen {
				lines[key.Value] = key.Line
				entries = append(entries, key, value)
			}
		}
	}
	mapping.Content = entries
	return nil
}
