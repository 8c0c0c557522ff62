//go:build monitoring

package monitoring

import (
	"bufio"
	_ "embed"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cacheproxy/cacheproxy/test/testbed"
)

// A browser is one tab of a headless Chromium. It is driven by the DevTools
// protocol over a pipe: JSON messages, each ended by a zero byte.
type browser struct {
	t        *testing.T
	commands *os.File
	replies  *os.File
	reader   *bufio.Reader
	session  string
	calls    int

	requested []string // every URL that the page asked for
	faults    []string // its uncaught exceptions, and what its policy refused
}

type object = map[string]any

func startBrowser(t *testing.T) *browser {
	t.Helper()
	theirIn, commands, err := os.Pipe()
	must(t, err)
	replies, theirOut, err := os.Pipe()
	must(t, err)
	// Not t.TempDir: Chromium's helpers may still be writing when it is removed.
	profile, err := os.MkdirTemp("", "cacheproxy-chromium-")
	must(t, err)
	cmd := exec.Command("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--hide-scrollbars",
		"--disable-background-networking", "--disable-component-update", "--disable-sync",
		"--remote-debugging-pipe", "--user-data-dir="+profile)
	if os.Geteuid() == 0 {
		cmd.Args = append(cmd.Args, "--no-sandbox") // Chromium will not start as root with it
	}
	cmd.ExtraFiles = []*os.File{theirIn, theirOut}
	must(t, cmd.Start())
	theirIn.Close()
	theirOut.Close()
	t.Cleanup(func() {
		commands.Close() // which ends Chromium
		defer time.AfterFunc(testbed.Patience, func() { _ = cmd.Process.Kill() }).Stop()
		_ = cmd.Wait()
		replies.Close()
		_ = os.RemoveAll(profile)
	})

	b := &browser{t: t, commands: commands, replies: replies, reader: bufio.NewReader(replies)}
	tab := b.call("Target.createTarget", object{"url": "about:blank"})
	b.session = b.call("Target.attachToTarget", object{"targetId": tab.TargetID, "flatten": true}).SessionID
	for _, domain := range []string{"Runtime", "Log", "Network"} {
		b.call(domain+".enable", object{})
	}
	return b
}

// A result has the fields of every method that is called here.
type result struct {
	TargetID, SessionID string
	Data                []byte
	Result              struct{ Value json.RawMessage }
	ExceptionDetails    json.RawMessage
}

func (b *browser) call(method string, params object) result {
	b.t.Helper()
	b.calls++
	command := object{"id": b.calls, "method": method, "params": params}
	if b.session != "" {
		command["sessionId"] = b.session
	}
	text, err := json.Marshal(command)
	must(b.t, err)
	_, err = b.commands.Write(append(text, 0))
	must(b.t, err)
	must(b.t, b.replies.SetReadDeadline(time.Now().Add(2*testbed.Patience)))
	for {
		text, err := b.reader.ReadBytes(0)
		must(b.t, err)
		var message struct {
			ID     int
			Result result
			Error  json.RawMessage
			Method string
			Params struct {
				Request struct{ URL string }
				Entry   struct{ Source, Level string }
			}
		}
		must(b.t, json.Unmarshal(text[:len(text)-1], &message))
		switch entry := message.Params.Entry; {
		case message.ID == b.calls && message.Error == nil && message.Result.ExceptionDetails == nil:
			return message.Result
		case message.ID == b.calls:
			b.t.Fatalf("%s %v: %s", method, params, text)
		case message.Method == "Network.requestWillBeSent":
			b.requested = append(b.requested, message.Params.Request.URL)
		case message.Method == "Runtime.exceptionThrown", entry.Level == "error" && entry.Source != "network":
			b.faults = append(b.faults, string(text))
		}
	}
}

// open shows a proxy's status page. The test fails if the page throws, or asks
// any other address for anything.
func (b *browser) open(admin string) {
	b.t.Helper()
	origin := "http://" + admin + "/"
	b.resize(desktop)
	b.call("Page.navigate", object{"url": origin})
	b.t.Cleanup(func() {
		for _, url := range b.requested {
			if !strings.HasPrefix(url, origin) {
				b.t.Errorf("the page asked for %s", url)
			}
		}
		if len(b.faults) > 0 || len(b.requested) == 0 {
			b.t.Errorf("after %d requests, the page's faults are %v", len(b.requested), b.faults)
		}
	})
}

func evaluate[T any](b *browser, script string) (value T) {
	b.t.Helper()
	got := b.call("Runtime.evaluate", object{"expression": script, "returnByValue": true})
	must(b.t, json.Unmarshal(got.Result.Value, &value))
	return value
}

// texts returns that of each element that matches a CSS selector.
func (b *browser) texts(selector string) []string {
	b.t.Helper()
	return evaluate[[]string](b, fmt.Sprintf("[...document.querySelectorAll(%q)].map(e => e.textContent)", selector))
}

// await waits until the elements that match a selector have the wanted text among them.
func (b *browser) await(selector, want string) {
	b.t.Helper()
	var got string
	defer func() {
		if !strings.Contains(got, want) {
			b.t.Logf("%s last had %q; faults: %v", selector, got, b.faults)
		}
	}()
	testbed.Eventually(b.t, fmt.Sprintf("%q in %s", want, selector), func() bool {
		got = strings.Join(b.texts(selector), "|")
		return strings.Contains(got, want)
	})
}

// Widths of a screen.
const desktop, phone = 1000, 360

func (b *browser) resize(width int) {
	b.t.Helper()
	b.call("Emulation.setDeviceMetricsOverride", object{"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": false})
}

//go:embed testdata/flaws.js
var findFlaws string

// inspect requires the page to fit and be legible on each screen, in light and
// dark. If SCREENSHOTS names a directory, it saves a picture of each there.
func (b *browser) inspect(name string) {
	b.t.Helper()
	for _, width := range []int{phone, desktop} {
		for _, scheme := range []string{"dark", "light"} {
			b.resize(width)
			b.call("Emulation.setEmulatedMedia", object{"features": []object{{"name": "prefers-color-scheme", "value": scheme}}})
			for _, flaw := range evaluate[[]string](b, findFlaws) {
				b.t.Errorf("%s, %d wide, %s: %s", name, width, scheme, flaw)
			}
			if dir := os.Getenv("SCREENSHOTS"); dir != "" {
				clip := object{"x": 0, "y": 0, "width": width, "height": evaluate[int](b, "document.body.scrollHeight"), "scale": 1}
				picture := b.call("Page.captureScreenshot", object{"clip": clip, "captureBeyondViewport": true})
				must(b.t, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%s-%d-%s.png", name, width, scheme)), picture.Data, 0o600))
			}
		}
	}
}
