package docs

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"

	"github.com/backstop/backstop/e2e/internal/repo"
)

// page is what the tests need of a Markdown file.
type page struct {
	name    string
	code    []block
	links   []string
	anchors map[string]bool
}

// block is Go code, and the line of its page on which it starts.
type block struct {
	text string
	line int
}

var (
	goComment  = regexp.MustCompile(`(?s)<!--\s*go:(.*?)-->`)
	htmlLink   = regexp.MustCompile(`\b(?:href|src|srcset)="([^"]+)"`)
	notInSlugs = regexp.MustCompile(`[^\pL\pN_ -]`)
)

func pages(t *testing.T) (all []page) {
	for _, name := range repo.Files(t) {
		if strings.HasSuffix(name, ".md") && !strings.Contains(name, "testdata/") {
			all = append(all, parsePage(name, repo.Read(t, name)))
		}
	}
	if len(all) == 0 {
		t.Fatal("found no pages")
	}
	return all
}

func parsePage(name string, source []byte) page {
	p := page{name: name, anchors: map[string]bool{}}
	lineAt := func(offset int) int { return 1 + bytes.Count(source[:offset], []byte("\n")) }
	html := func(start, stop int) {
		for _, m := range goComment.FindAllSubmatchIndex(source[start:stop], -1) {
			code := string(source[start+m[2] : start+m[3]])
			p.code = append(p.code, block{code + "\n", lineAt(start + m[2])})
		}
		for _, m := range htmlLink.FindAllSubmatch(source[start:stop], -1) {
			p.links = append(p.links, string(m[1]))
		}
	}
	document := goldmark.New(goldmark.WithExtensions(extension.GFM)).Parser().Parse(text.NewReader(source))
	walk(document, func(node ast.Node) {
		switch n := node.(type) {
		case *ast.FencedCodeBlock:
			if string(n.Language(source)) == "go" && n.Lines().Len() > 0 {
				p.code = append(p.code, block{string(n.Lines().Value(source)), lineAt(n.Lines().At(0).Start)})
			}
		case *ast.HTMLBlock:
			html(n.Lines().At(0).Start, max(n.Lines().At(n.Lines().Len()-1).Stop, n.ClosureLine.Stop))
		case *ast.RawHTML:
			html(n.Segments.At(0).Start, n.Segments.At(n.Segments.Len()-1).Stop)
		case *ast.Link:
			p.links = append(p.links, string(n.Destination))
		case *ast.Image:
			p.links = append(p.links, string(n.Destination))
		case *ast.Heading:
			p.addAnchor(n, source)
		}
	})
	return p
}

// addAnchor names a heading as GitHub does.
func (p page) addAnchor(heading ast.Node, source []byte) {
	var title strings.Builder
	walk(heading, func(node ast.Node) {
		if n, ok := node.(*ast.Text); ok {
			title.Write(n.Value(source))
		}
	})
	slug := strings.ReplaceAll(notInSlugs.ReplaceAllString(strings.ToLower(title.String()), ""), " ", "-")
	anchor := slug
	for i := 1; p.anchors[anchor]; i++ {
		anchor = fmt.Sprintf("%s-%d", slug, i)
	}
	p.anchors[anchor] = true
}

func walk(node ast.Node, visit func(ast.Node)) {
	visit(node)
	for child := node.FirstChild(); child != nil; child = child.NextSibling() {
		walk(child, visit)
	}
}
