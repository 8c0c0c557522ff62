package yamlfile

import (
	"reflect"
	"strings"
	"time"
)

// A Schema is a JSON Schema. It covers what the tags say: keys, types, choices,
// bounds and defaults. It wants choices in lower case, so that editors offer them.
type Schema struct {
	Dialect string `json:"$schema,omitempty"`
	Title   string `json:"title,omitempty"`

	Description string    `json:"description,omitempty"`
	Type        []string  `json:"type"`
	Enum        []*string `json:"enum,omitempty"`
	Pattern     string    `json:"pattern,omitempty"`
	Minimum     *int64    `json:"minimum,omitempty"`
	Maximum     *int64    `json:"maximum,omitempty"`
	Default     literal   `json:"default,omitempty"`

	Items      *Schema            `json:"items,omitempty"`
	Properties map[string]*Schema `json:"properties,omitempty"`
	Required   []string           `json:"required,omitempty"`
	// Entries describes the values of a map, whatever their keys.
	Entries    map[string]*Schema `json:"patternProperties,omitempty"`
	Additional *bool              `json:"additionalProperties,omitempty"`
}

// A literal is a tag's value, which is a number in JSON if it looks like one.
type literal string

func (l literal) MarshalJSON() ([]byte, error) {
	if _, err := parseInteger(string(l)); err == nil {
		return []byte(l), nil
	}
	return []byte(quote(string(l))), nil
}

// SchemaOf describes the documents that Decode reads into a T.
func SchemaOf[T any](title string) *Schema {
	schema := describe(reflect.TypeFor[T](), "")
	schema.Dialect, schema.Title = "http://json-schema.org/draft-07/schema#", title
	return schema
}

func describe(t reflect.Type, tag reflect.StructTag) *Schema {
	switch t.Kind() {
	case reflect.Pointer:
		return describe(t.Elem(), tag)
	case reflect.Struct:
		return describeStruct(t)
	case reflect.Map:
		return &Schema{Type: []string{"object"}, Entries: map[string]*Schema{".*": describe(t.Elem(), tag)}}
	case reflect.Slice:
		return &Schema{Type: []string{"array"}, Items: describe(t.Elem(), tag)}
	case reflect.Bool:
		return &Schema{Type: []string{"boolean", "string"}, Pattern: `^(true|yes|on|false|no|off)$`}
	case reflect.String:
		schema := &Schema{Type: []string{"string", "number", "boolean"}}
		for choice := range strings.FieldsSeq(tag.Get("oneof")) {
			schema.Type, schema.Enum = []string{"string"}, append(schema.Enum, &choice)
		}
		return schema
	}
	return describeNumber(t, tag)
}

func describeStruct(t reflect.Type) *Schema {
	schema := &Schema{Type: []string{"object"}, Properties: map[string]*Schema{}, Additional: new(bool)}
	for _, field := range reflect.VisibleFields(t) {
		name, isKey := field.Tag.Lookup("yaml")
		if !isKey {
			continue
		}
		property := describe(field.Type, field.Tag)
		property.Default, schema.Properties[name] = literal(field.Tag.Get("default")), property
		switch {
		case field.Tag.Get("required") != "":
			schema.Required = append(schema.Required, name)
		case field.Tag.Get("notnull") == "":
			if property.Type = append(property.Type, "null"); property.Enum != nil {
				property.Enum = append(property.Enum, nil)
			}
		}
	}
	return schema
}

func describeNumber(t reflect.Type, tag reflect.StructTag) *Schema {
	var bounds string
	if least := tag.Get("min"); least != "" {
		bounds = "; at least " + least
	}
	if most := tag.Get("max"); most != "" {
		bounds += "; at most " + most
	}
	schema, parse := &Schema{Type: []string{"integer", "string"}, Pattern: `^[+-]?[0-9]+$`}, parseInteger
	switch {
	case t == reflect.TypeFor[time.Duration]():
		return &Schema{
			Type: []string{"string"}, Pattern: `^(0|([0-9.]+(ns|us|µs|ms|s|m|h))+)$`,
			Description: "A duration, such as 250ms" + bounds,
		}
	case tag.Get("unit") == "bytes":
		schema.Pattern, schema.Description, parse = `^[0-9.]+ ?([KMGTkmgt][Ii]?)?[Bb]?$`, "A size, such as 64MiB"+bounds, parseSize
	}
	if least, err := parse(tag.Get("min")); err == nil {
		schema.Minimum = &least
	}
	if most, err := parse(tag.Get("max")); err == nil {
		schema.Maximum = &most
	}
	return schema
}
