package yamlfile

import (
	"maps"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// splice sets a key in each mapping of a list by editing the text, which keeps
// a diff to the lines that matter. The parser says where a value starts but not
// where it ends, so the result is only right if it parses to what was meant.
func splice(data []byte, list *yaml.Node, key string, values []string, isJSON bool) []byte {
	lines := strings.Split(string(data), "\n")
	for i, item := range slices.Backward(list.Content) { // so that no edit shifts the next
		value, entry := strconv.Quote(values[i]), key+": "
		if isJSON {
			entry = strconv.Quote(key) + ": "
		}
		scalar, exists := lastScalar(item, key)
		if scalar == nil || scalar.Line > len(lines) {
			return nil
		}
		line := []rune(lines[scalar.Line-1])
		start := scalar.Column - 1
		end := start + len([]rune(scalar.Value))
		if scalar.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0 {
			end += 2
		}
		if end > len(line) {
			return nil
		}
		head, old, tail := string(line[:start]), string(line[start:end]), string(line[end:])
		newLine := "\n" + strings.Repeat(" ", item.Content[0].Column-1)
		switch {
		case exists && scalar.Value == values[i]:
		case exists:
			lines[scalar.Line-1] = head + value + tail
		case item.Style&yaml.FlowStyle == 0:
			lines[scalar.Line-1] += newLine + entry + value
		case scalar.Line > item.Line:
			lines[scalar.Line-1] = head + old + "," + newLine + entry + value + tail
		default:
			lines[scalar.Line-1] = head + old + ", " + entry + value + tail
		}
	}
	return []byte(strings.Join(lines, "\n"))
}

// lastScalar returns the key's value if it exists, and else the one to put it after.
func lastScalar(mapping *yaml.Node, key string) (scalar *yaml.Node, exists bool) {
	for name, value := range pairs(mapping) {
		if name.Value == key {
			return value, true
		}
		if value.Kind == yaml.ScalarNode && !isNull(value) {
			scalar = value
		}
	}
	return scalar, false
}

// alike reports whether two trees hold the same text, whatever the order of keys.
func alike(a, b *yaml.Node) bool {
	if a.Kind != b.Kind || a.Value != b.Value || len(a.Content) != len(b.Content) {
		return false
	}
	if a.Kind != yaml.MappingNode {
		return slices.EqualFunc(a.Content, b.Content, alike)
	}
	return maps.EqualFunc(entries(a), entries(b), alike)
}

func entries(mapping *yaml.Node) map[string]*yaml.Node {
	byKey := map[string]*yaml.Node{}
	for key, value := range pairs(mapping) {
		byKey[key.Value] = value
	}
	return byKey
}
