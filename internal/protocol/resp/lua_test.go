package resp

import (
	"bytes"
	"fmt"
	"testing"
)

var outlines = map[string]string{
	`redis.call('select', 1)`:                                      "SELECT",
	`rcall ( "SELECT" , ARGV[9])`:                                  "SELECT",
	`pcall(redis.call, [[Select]], 1)`:                             "SELECT",
	`-- redis.call('select', 1)`:                                   "",
	"--[=[\nredis.call('select', 1) ]] ]=] return select('#', 1)":  "#",
	`return 'it\'s' == "call('select')"`:                           `it\'s call('select')`,
	`redis.call('SET', KEYS[1], ARGV[1])`:                          "",
	`redis.call('GET', ARGV[1])`:                                   "argument",
	`redis.call('GET', KEYS[1] .. ':lock')`:                        "key:lock",
	`local k = 'user:' .. tostring(t[ARGV[2]]) .. ':' .. a.b x=1`:  "user:0:0",
	`local k = ARGV[1]..id; local j = prefix .. 'user:1:a' .. 'b'`: "argument0",
	`local k = 'user:' .. #ids .. ':cart'`:                         "user:0:cart",
	`redis.call('PUBLISH', 'user:1:news', 'hello')`:                "hello",
}

func TestOutlinesOfScripts(t *testing.T) {
	for source, want := range outlines {
		var found [][]byte
		o := OutlineOf([]byte(source))
		if o.Selects {
			found = append(found, []byte("SELECT"))
		}
		for name := range o.Names {
			if text := name.With([][]byte{[]byte("key")}, [][]byte{[]byte("argument")}); text != nil {
				found = append(found, text)
			}
		}
		if got := string(bytes.Join(found, []byte(" "))); got != want {
			t.Errorf("%s: found %q, want %q", source, got, want)
		}
	}
}

func TestALongScriptShowsAllItsNames(t *testing.T) {
	var source []byte
	for i := range 2 * maxKeptNames {
		source = fmt.Appendf(source, "redis.call('GET', 'key%d')\n", i)
	}
	o, found := OutlineOf(append(source, "redis.call('SELECT', 1)"...)), 0
	for name := range o.Names {
		if got, want := string(name.With(nil, nil)), fmt.Sprint("key", found); got != want {
			t.Fatalf("found %q, want %q", got, want)
		}
		found++
	}
	if found != 2*maxKeptNames || !o.Selects {
		t.Errorf("found %d names, and SELECT: %t", found, o.Selects)
	}
}

func FuzzOutline(f *testing.F) {
	for source := range outlines {
		f.Add([]byte(source))
	}
	f.Fuzz(func(t *testing.T, source []byte) {
		for name := range OutlineOf(source).Names {
			if size := len(name.With([][]byte{source}, nil)); size > 2*maxScriptNameSize {
				t.Errorf("a name has %d bytes", size)
			}
		}
	})
}
