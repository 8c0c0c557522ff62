package yamlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"slices"

	"go.yaml.in/yaml/v3"
)

// Encode writes a value as YAML, indented as the samples are.
func Encode[T any](value T) ([]byte, error) {
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(value), encoder.Close())
	return out.Bytes(), err
}

// SetInEach returns a document, which Decode must accept, with a key set in each
// mapping of the list at path. Lines end in LF, and as a rule nothing else changes.
// Text that cannot be edited in place is laid out anew, with its comments; if the
// list shares anything through an anchor, with all aliases written out.
func SetInEach(data []byte, path []string, key string, values []string) ([]byte, error) {
	data = bytes.ReplaceAll(data, []byte("\r\n"), []byte("\n"))
	var document yaml.Node
	if err := yaml.Unmarshal(data, &document); err != nil {
		return nil, err
	}
	if len(document.Content) == 0 || isNull(document.Content[0]) {
		return nil, errors.New("the file starts with an empty document; remove the extra ---")
	}
	list, shared := follow(document.Content[0], path)
	if shared {
		root, err := new(expander).expand(document.Content[0], 0)
		if err != nil {
			return nil, err
		}
		dropAnchors(root)
		document.Content[0] = root
		list, _ = follow(root, path)
	}
	isJSON, spliced := json.Valid(data), []byte(nil)
	if !shared {
		spliced = splice(data, list, key, values, isJSON)
	}
	for i, item := range list.Content {
		set(item, key, values[i], isJSON)
	}
	if got, err := parse(spliced); err == nil && len(got) == 1 && alike(got[0], document.Content[0]) {
		return spliced, nil
	}
	edited, err := Encode(&document)
	var indented bytes.Buffer
	if err == nil && isJSON && json.Indent(&indented, edited, "", "  ") == nil {
		return indented.Bytes(), nil
	}
	return edited, err
}

// follow returns the node at path, unless it is shared with another place.
func follow(node *yaml.Node, path []string) (found *yaml.Node, shared bool) {
	for _, name := range path {
		next := Position{node: node}.Key(name).node
		if node.Anchor != "" || next == nil { // behind an alias or a merge
			return nil, true
		}
		node = next
	}
	return node, shares(node)
}

func shares(node *yaml.Node) bool {
	return node.Anchor != "" || node.Kind == yaml.AliasNode || slices.ContainsFunc(node.Content, shares)
}

func dropAnchors(node *yaml.Node) {
	node.Anchor = ""
	for _, child := range node.Content {
		dropAnchors(child)
	}
}

func set(mapping *yaml.Node, key, text string, quoteKey bool) {
	value := &yaml.Node{Kind: yaml.ScalarNode, Value: text, Style: yaml.DoubleQuotedStyle}
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == key {
			value.LineComment, mapping.Content[i+1] = mapping.Content[i+1].LineComment, value
			return
		}
	}
	name := &yaml.Node{Kind: yaml.ScalarNode, Value: key}
	if quoteKey {
		name.Style = yaml.DoubleQuotedStyle
	}
	mapping.Content = append(mapping.Content, name, value)
}
