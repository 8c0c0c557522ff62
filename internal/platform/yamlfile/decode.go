package yamlfile

import (
	"reflect"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"
	"go.yaml.in/yaml/v3"
)

func decode(at Position, out reflect.Value, tag reflect.StructTag) error {
	switch out.Kind() {
	case reflect.Pointer:
		out.Set(reflect.New(out.Type().Elem()))
		return decode(at, out.Elem(), tag)
	case reflect.Struct:
		if err := expect(at, yaml.MappingNode); err != nil {
			return err
		}
		return decodeStruct(at, out)
	case reflect.Map:
		return decodeMap(at, out, tag)
	case reflect.Slice:
		return decodeSlice(at, out, tag)
	}
	if err := expect(at, yaml.ScalarNode); err != nil {
		return err
	}
	if err := setScalar(out, at.node.Value, tag); err != nil {
		return at.Errorf("%v", err)
	}
	return nil
}

var kindNames = map[yaml.Kind]string{
	yaml.MappingNode:  "a mapping of keys to values",
	yaml.SequenceNode: "a list",
	yaml.ScalarNode:   "a single value",
}

func expect(at Position, kind yaml.Kind) error {
	switch {
	case at.is(kind):
		return nil
	case !at.Present():
		return at.Errorf("expected %s, found nothing", kindNames[kind])
	case kind == yaml.ScalarNode:
		return at.Errorf("expected a single value, found %s; put quotes around text with brackets or braces", kindNames[at.node.Kind])
	}
	return at.Errorf("expected %s, found %s", kindNames[kind], kindNames[at.node.Kind])
}

// decodeStruct also runs for a section that is left out, to apply its defaults.
func decodeStruct(at Position, out reflect.Value) error {
	if err := refuseUnknownKeys(at, out.Type()); err != nil {
		return err
	}
	for _, field := range reflect.VisibleFields(out.Type()) {
		name, isKey := field.Tag.Lookup("yaml")
		if !isKey {
			continue
		}
		var err error
		value := out.FieldByIndex(field.Index)
		switch entry := at.Key(name); {
		case entry.Present():
			err = decode(entry, value, field.Tag)
		case field.Tag.Get("required") != "", field.Tag.Get("notnull") != "" && entry.node != nil:
			err = entry.Errorf("a value is required")
		case field.Tag.Get("default") != "":
			err = setScalar(value, field.Tag.Get("default"), field.Tag)
		case value.Kind() == reflect.Struct:
			err = decodeStruct(entry, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func refuseUnknownKeys(at Position, section reflect.Type) error {
	if !at.Present() {
		return nil
	}
	var known []string
	for _, field := range reflect.VisibleFields(section) {
		if name, isKey := field.Tag.Lookup("yaml"); isKey {
			known = append(known, name)
		}
	}
	for key := range pairs(at.node) {
		if !slices.Contains(known, key.Value) {
			at.line = key.Line
			return at.Errorf("unknown key %s; the nearest valid key is %q", quote(key.Value), Nearest(key.Value, known))
		}
	}
	return nil
}

func decodeMap(at Position, out reflect.Value, tag reflect.StructTag) error {
	if err := expect(at, yaml.MappingNode); err != nil {
		return err
	}
	out.Set(reflect.MakeMap(out.Type()))
	for key, node := range pairs(at.node) {
		value := reflect.New(out.Type().Elem()).Elem()
		if err := decode(at.entry(key, node), value, tag); err != nil {
			return err
		}
		out.SetMapIndex(reflect.ValueOf(key.Value), value)
	}
	return nil
}

func decodeSlice(at Position, out reflect.Value, tag reflect.StructTag) error {
	if err := expect(at, yaml.SequenceNode); err != nil {
		return err
	}
	out.Set(reflect.MakeSlice(out.Type(), len(at.node.Content), len(at.node.Content)))
	for i := range at.node.Content {
		if err := decode(at.Index(i), out.Index(i), tag); err != nil {
			return err
		}
	}
	return nil
}

// Nearest returns the choice that word is most likely a misspelling of.
// There must be at least one choice.
func Nearest(word string, choices []string) string {
	const longest = 64 // bounds the work; nobody mistypes more
	word = strings.ToLower(word[:min(len(word), longest)])
	return slices.MinFunc(choices, func(a, b string) int {
		return levenshtein.ComputeDistance(word, a) - levenshtein.ComputeDistance(word, b)
	})
}
