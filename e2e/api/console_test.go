package api

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/memory"
	"github.com/backstop/backstop/deadletter"
	"github.com/backstop/backstop/deadletter/console"
)

var formID = regexp.MustCompile(`name="id" value="([^"]+)"`)

// People keep these links in runbooks and alerts. Add to the table, and change nothing in it.
func TestConsoleLinksKeepTheirMeaning(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		topology := broker.Topology{Queues: []broker.Queue{{Name: "orders"}}}
		b := memory.New(topology)
		defer b.Close()
		must(t, b.Forward(t.Context(), []broker.Envelope{{
			RoutingKey: "orders.failed", MessageID: "A-1", Body: []byte("two apples"),
			Headers: map[string]any{"x-failure-reason": "permanent", "x-failure-error": "out of stock", "x-failure-queue": "orders"},
		}})[0])
		m, err := deadletter.Queue{Broker: b, Name: "orders.failed"}.Find(t.Context(), deadletter.Filter{})
		must(t, err)
		c, err := console.New(console.Config{Broker: b, Topology: topology, ArchiveDir: t.TempDir(), Logger: slog.New(slog.DiscardHandler)})
		must(t, err)
		defer c.Close()

		const page, file = "text/html", "application/octet-stream"
		job := ""
		for _, route := range []struct {
			request, form string
			status        int
			kind, text    string
		}{
			{"GET ?", "", 200, page, "<h1>Dead-letter queues"},
			{"GET ?queue=unknown", "", 404, page, ""},
			{"GET ?queue=orders.failed", "", 200, page, "<h1>orders.failed"},
			{"GET ?queue=orders.failed&find=A-1", "", 200, page, "1 of 1 message match"},
			{"GET ?queue=orders.failed&cause=CAUSE", "", 200, page, `<h1 class="error">out of stock`},
			{"GET ?queue=orders.failed&message=KEY", "", 200, page, "<h1>A-1"},
			{"GET ?queue=orders.failed&message=KEY&download", "", 200, file, "two apples"},
			{"GET ?queue=orders.failed&message=KEY&do=edit", "", 200, page, "<h1>Edit"},
			{"GET ?queue=orders.failed&cause=CAUSE&do=replay", "", 200, page, "<h1>Replay"},
			{"GET ?queue=orders.failed&cause=CAUSE&do=discard", "", 200, page, "<h1>Discard"},
			{"POST ?queue=orders.failed&cause=CAUSE&do=discard", "id=JOB&count=1", 303, "", ""},
			{"GET ?job=JOB", "", 200, page, "<h1>Discard of 1 message"},
			{"GET ?job=JOB&download", "", 200, file, `"id":"A-1"`},
			{"POST ?job=JOB", "", 303, "", ""},
		} {
			fill := strings.NewReplacer("CAUSE", m.Cause().Key, "KEY", m.Key(), "JOB", job).Replace
			method, query, _ := strings.Cut(fill(route.request), " ")
			w, r := httptest.NewRecorder(), httptest.NewRequest(method, "http://localhost/"+query, strings.NewReader(fill(route.form)))
			r.RemoteAddr = "127.0.0.1:50000"
			if method == http.MethodPost {
				r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
			}
			c.ServeHTTP(w, r)
			synctest.Wait()
			kind, body := w.Header().Get("Content-Type"), w.Body.String()
			if w.Code != route.status || !strings.HasPrefix(kind, route.kind) || !strings.Contains(body, route.text) {
				t.Errorf("%s: want %d, %s and %q, got %d, %s:\n%s", route.request, route.status, route.kind, route.text, w.Code, kind, body)
			}
			if id := formID.FindStringSubmatch(body); id != nil {
				job = id[1]
			}
		}
	})
}
