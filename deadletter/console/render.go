package console

import (
	"bytes"
	"embed"
	"html/template"
	"net/http"
	"path"
)

//go:embed pages assets
var files embed.FS

// pages holds a template for each file of that directory.
type pages struct{ byName map[string]*template.Template }

func newPages() *pages {
	layout := template.Must(template.New("layout.html").Funcs(template.FuncMap{
		"show": show, "cut": cut, "number": number, "count": count, "size": size, "ago": ago, "stamp": stamp,
		"tone": tone, "capital": capital,
		"minus": func(a, b int) int { return a - b },
	}).ParseFS(files, "pages/layout.html"))
	p := &pages{byName: map[string]*template.Template{}}
	for _, name := range []string{"queues", "causes", "messages", "message", "confirm", "job", "refusal", "signin"} {
		p.byName[name] = template.Must(template.Must(layout.Clone()).ParseFS(files, "pages/"+name+".html"))
	}
	return p
}

// frame is what every page gets.
type frame struct {
	Title                string
	Target               target
	Admitted             bool
	ReadOnly, CanDiscard bool
	ArchiveDir           string
	Page                 any
}

// Actions returns the buttons for a cause or a message.
func (f frame) Actions(t target) actions {
	return actions{Target: t, CanChange: !f.ReadOnly, CanDiscard: f.CanDiscard}
}

type actions struct {
	Target                target
	CanChange, CanDiscard bool
}

func (v *visit) render(status int, name, title string, page any) {
	c := v.config
	var html bytes.Buffer
	err := v.pages.byName[name].Execute(&html, frame{
		Title: title, Target: v.target, Admitted: v.user != "", Page: page,
		ReadOnly: c.ReadOnly, CanDiscard: c.ArchiveDir != "", ArchiveDir: c.ArchiveDir,
	})
	if err != nil {
		c.Logger.Error("console: a page cannot be rendered", "page", name, "error", err)
		http.Error(v.w, "The page cannot be rendered. The log says why.", http.StatusInternalServerError)
		return
	}
	v.w.Header().Set("Content-Type", "text/html; charset=utf-8")
	v.w.WriteHeader(status)
	_, _ = html.WriteTo(v.w) // Nobody is left to tell of an error.
}

func (v *visit) asset(name string) error {
	content, err := files.ReadFile("assets/" + name)
	if err != nil {
		return refusal{status: http.StatusNotFound, Title: "No such file"}
	}
	// Package mime would ask the system, and Windows may call a script plain text.
	v.w.Header().Set("Content-Type", map[string]string{
		".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml",
	}[path.Ext(name)])
	v.w.Header().Set("Cache-Control", "max-age=300")
	_, _ = v.w.Write(content)
	return nil
}
