package yamlfile

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// setScalar goes by the field's type, not YAML's, so "2" is as good a number as
// 2, and 007 is as good a name as "007".
func setScalar(out reflect.Value, text string, tag reflect.StructTag) error {
	switch {
	case out.Kind() == reflect.String:
		return setString(out, text, tag)
	case out.Kind() == reflect.Bool:
		return setBool(out, text)
	case out.Type() == reflect.TypeFor[time.Duration]():
		return setNumber(out, text, tag, parseDuration)
	case tag.Get("unit") == "bytes":
		return setNumber(out, text, tag, parseSize)
	}
	return setNumber(out, text, tag, parseInteger)
}

func setString(out reflect.Value, text string, tag reflect.StructTag) error {
	if choices := strings.Fields(tag.Get("oneof")); len(choices) > 0 {
		choice := strings.ToLower(strings.TrimSpace(text))
		if !slices.Contains(choices, choice) {
			return fmt.Errorf("%s is not one of %s", quote(text), strings.Join(choices, ", "))
		}
		text = choice
	}
	out.SetString(text)
	return nil
}

func setBool(out reflect.Value, text string) error {
	switch strings.ToLower(strings.TrimSpace(text)) {
	case "true", "yes", "on":
		out.SetBool(true)
	case "false", "no", "off":
		out.SetBool(false)
	default:
		return fmt.Errorf("%s is not true or false", quote(text))
	}
	return nil
}

func setNumber(out reflect.Value, text string, tag reflect.StructTag, parse func(string) (int64, error)) error {
	n, err := parse(strings.TrimSpace(text))
	if err != nil {
		return err
	}
	if least, err := parse(tag.Get("min")); err == nil && n < least {
		return fmt.Errorf("must be at least %s, not %s", tag.Get("min"), quote(text))
	}
	if most, err := parse(tag.Get("max")); err == nil && n > most {
		return fmt.Errorf("must be at most %s, not %s", tag.Get("max"), quote(text))
	}
	if out.OverflowInt(n) {
		return fmt.Errorf("%s is too large", quote(text))
	}
	out.SetInt(n)
	return nil
}

func parseInteger(text string) (int64, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%s is not a whole number in plain digits", quote(text))
	}
	return n, nil
}

func parseDuration(text string) (int64, error) {
	d, err := time.ParseDuration(strings.ToLower(text))
	if err != nil {
		return 0, fmt.Errorf("%s is not a duration with a unit, such as 250ms or 2s", quote(text))
	}
	return int64(d), nil
}

func parseSize(text string) (int64, error) {
	n, err := humanize.ParseBytes(text)
	// The library drops commas, which would read 1,5MiB as 15MiB.
	if err != nil || n > math.MaxInt64 || strings.Contains(text, ",") {
		return 0, fmt.Errorf("%s is not a size, such as 4096, 512KiB or 1.5GiB", quote(text))
	}
	return int64(n), nil
}
