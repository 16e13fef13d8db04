package middleware_test

import (
	"context"
	"strings"
	"testing"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/middleware"
	"github.com/backstop/backstop/store"
)

// Keys are stored, so the values in these tests may never change.

func TestJSONKey(t *testing.T) {
	for body, want := range map[string]string{
		`{"id":"A-1"}`:                                       "A-1",
		"\ufeff{\r\n\t\"id\": \"A-1\"\r\n}":                  "A-1",
		"\xff\xfe{\x00\"\x00i\x00d\x00\"\x00:\x007\x00}\x00": "7",
		`{"id":"caf\u00e9"}`:                                 "café",
		`{"id":9007199254740993}`:                            "9007199254740993",
		`{"id":123456789012345678901234567890}`:              "123456789012345678901234567890",
		`{"id":700.00}`:                                      "700",
		`{"id":7.05}`:                                        "7.05",
		`{"id":0}`:                                           "0",
		`{"id":{ "a": [1, 2] }}`:                             `{"a":[1,2]}`,
		`{"id":{ }}`:                                         "",
		`{"id":null}`:                                        "",
		`{"id":""}`:                                          "",
		`{"order":{"id":"A-1"}}`:                             "",
		`{"id":"A-1","amount":`:                              "",
		``:                                                   "",
		`{"id":` + strings.Repeat("[", 1_000_000):            "",
	} {
		if got := middleware.JSONKey("id")(message.NewMessage("", []byte(body))); got != want {
			t.Errorf("%.60q has key %q, want %q", body, got, want)
		}
	}
}

func TestKeysOfSeveralParts(t *testing.T) {
	m := message.NewMessage("", []byte(`{"order":{"id":"a:b"},"lines":[7]}`))
	m.Metadata = message.Metadata{"tenant": "a:b", "order": "7"}
	for _, c := range [][2]string{
		{middleware.JSONKey("order.id", "lines.0")(m), "3:a:b:1:7"},
		{middleware.JSONKey("order.id", "lines.1")(m), ""},
		{middleware.HeaderKey("tenant", "order")(m), "3:a:b:1:7"},
		{middleware.HeaderKey("tenant")(m), "a:b"},
		{middleware.HeaderKey("tenant", "missing")(m), ""},
		{middleware.BodyKey(message.NewMessage("", []byte("abc"))), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"},
		{middleware.BodyKey(message.NewMessage("", nil)), ""},
	} {
		if c[0] != c[1] {
			t.Errorf("key %q, want %q", c[0], c[1])
		}
	}
}

func TestCloudEventIsKnownByItsSourceAndID(t *testing.T) {
	for _, c := range []struct {
		id, body string
		headers  message.Metadata
		want     string
	}{
		{"1", "", message.Metadata{"cloudEvents_id": "1", "cloudEvents_source": "/eu"}, "3:/eu:1:1"},
		{"1", "", message.Metadata{"cloudEvents:id": "1", "cloudEvents:source": "/us"}, "3:/us:1:1"},
		{"", "", message.Metadata{"ce_id": "1", "ce_source": "/eu"}, "3:/eu:1:1"},
		{"1", `{"id":"1","source":"/eu"}`, message.Metadata{broker.ContentTypeKey: "application/cloudevents+json; charset=utf-8"}, "3:/eu:1:1"},
		{"own", "", message.Metadata{"cloudEvents_id": "inherited", "cloudEvents_source": "/eu"}, "own"},
	} {
		m, d := delivered(context.Background(), c.id)
		m.Payload, m.Metadata, d.Metadata = []byte(c.body), c.headers, c.headers
		if _, err := (middleware.Idempotency{Store: store.NewMemory()}).Middleware(followUp)(m); err != nil {
			t.Fatal(err)
		}
		if want := "6:orders:" + c.want; d.IdempotencyKey != want {
			t.Errorf("%v has key %q, want %q", c.headers, d.IdempotencyKey, want)
		}
	}
}
