package console

import (
	"errors"
	"net/http"
	"strings"

	"github.com/backstop/backstop/deadletter"
)

const (
	maxEditable = 1 << 20
	// maxRevised is the largest body that RabbitMQ 4 takes by default.
	maxRevised = 16 << 20
)

// revision is what an operator has typed into an edit form.
type revision struct {
	// Text is the body of one message.
	Text string
	// Old is replaced by New in every body of a cause.
	Old, New string
	// Changed counts the bodies that this changes.
	Changed int
	// Around is the text of the first of them, split at each Old.
	Around []string
	// Skipped is why the first of the others would stay parked.
	Skipped string
}

type editor func(deadletter.Message) ([]byte, error)

func editable(m deadletter.Message) (string, error) {
	text, ok := m.Text()
	if !ok || len(text) > maxEditable {
		return "", refusal{status: http.StatusConflict, Title: "This body cannot be edited here",
			Text: "The console edits text of up to 1 MiB. Use backstop dlq edit."}
	}
	return text, nil
}

// revise returns the edit that the form confirms, or else shows the form again.
func (v *visit) revise() (editor, error) {
	if v.target.Key != "" {
		return v.reviseMessage(v.r.PostForm.Get("body"))
	}
	return v.reviseCause(v.r.PostForm.Get("old"), v.r.PostForm.Get("new"))
}

func (v *visit) reviseMessage(text string) (editor, error) {
	p, err := v.propose(edit, func(deadletter.Message) {})
	if err != nil {
		return nil, err
	}
	old, err := editable(p.First)
	if err != nil {
		return nil, err
	}
	// A browser sends every line break as CRLF.
	if !strings.Contains(old, "\r\n") {
		text = strings.ReplaceAll(text, "\r\n", "\n")
	}
	body, err := p.First.Revise([]byte(text))
	if err != nil {
		p.Text, p.Problem = text, err.Error()
		v.ask(http.StatusUnprocessableEntity, p)
		return nil, nil
	}
	return func(deadletter.Message) ([]byte, error) { return body, nil }, nil
}

func (v *visit) reviseCause(old, replacement string) (editor, error) {
	if old == "" {
		return nil, badRequest("Give the text to replace.")
	}
	replace := func(m deadletter.Message) ([]byte, error) {
		text, _ := m.Text()
		switch n := strings.Count(text, old); {
		case n == 0:
			return nil, errors.New("its body does not contain the text")
		case len(text)+n*(len(replacement)-len(old)) > maxRevised:
			return nil, errors.New("the new body would be over 16 MiB")
		}
		return m.Revise([]byte(strings.ReplaceAll(text, old, replacement)))
	}
	if !v.r.PostForm.Has("preview") {
		return replace, nil
	}

	r := revision{Old: old, New: replacement}
	p, err := v.propose(edit, func(m deadletter.Message) {
		if _, err := replace(m); err != nil {
			if r.Skipped == "" {
				r.Skipped = err.Error()
			}
			return
		}
		if r.Changed++; r.Changed == 1 {
			text, _ := m.Text()
			r.Around = around(text, old)
		}
	})
	if err != nil {
		return nil, err
	}
	p.revision = r
	p.Text, _ = editable(p.First) // It is only an example here.
	if r.Changed == 0 {
		p.Problem = "no message would change: " + r.Skipped
	}
	v.ask(http.StatusOK, p)
	return nil, nil
}

// around keeps the first few places where old occurs, with what is next to them.
func around(text, old string) []string {
	const mostPlaces, context = 20, 300
	parts := strings.SplitN(text, old, mostPlaces+1)
	for i, part := range parts {
		if len(part) > 2*context {
			parts[i] = cut(context, part) + strings.ToValidUTF8(part[len(part)-context:], "")
		}
	}
	if last := parts[len(parts)-1]; strings.Contains(last, old) {
		before, _, _ := strings.Cut(last, old)
		parts[len(parts)-1] = before + "…"
	}
	return parts
}
