package docs

import (
	"fmt"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/backstop/backstop/e2e/internal/repo"
)

// site holds every file and directory, and the anchors of those that are pages.
type site map[string]map[string]bool

func newSite(files []string, pages []page) site {
	s := site{".": nil}
	for _, name := range files {
		for ; name != "."; name = path.Dir(name) {
			s[name] = nil
		}
	}
	for _, p := range pages {
		s[p.name] = p.anchors
	}
	return s
}

func (s site) follow(from, link string) error {
	u, err := url.Parse(link)
	if err != nil || u.Scheme != "" || u.Host != "" {
		return err
	}
	target := path.Join(path.Dir(from), u.Path)
	if u.Path == "" {
		target = from
	} else if path.IsAbs(u.Path) {
		target = path.Join(".", u.Path)
	}
	anchors, exists := s[target]
	if !exists {
		return fmt.Errorf("there is no %s", target)
	}
	if u.Fragment != "" && anchors != nil && !anchors[u.Fragment] {
		return fmt.Errorf("%s has no heading for #%s", target, u.Fragment)
	}
	return nil
}

func TestLinksLeadSomewhere(t *testing.T) {
	all := pages(t)
	s := newSite(repo.Files(t), all)
	for _, p := range all {
		for _, link := range p.links {
			if err := s.follow(p.name, link); err != nil {
				t.Errorf("%s links to %s: %v", p.name, link, err)
			}
		}
	}
}

func TestPagesMentionedInSourceExist(t *testing.T) {
	mention := regexp.MustCompile(`\bdocs/[\w/-]+\.md(#[\w-]+)?`)
	files := repo.Files(t)
	s := newSite(files, pages(t))
	for _, name := range files {
		if strings.HasSuffix(name, ".md") || strings.HasPrefix(name, "e2e/docs/") {
			continue
		}
		for _, link := range mention.FindAllString(string(repo.Read(t, name)), -1) {
			if err := s.follow(name, "/"+link); err != nil {
				t.Errorf("%s mentions %s: %v", name, link, err)
			}
		}
	}
}

func TestBrokenLinksAreFound(t *testing.T) {
	p := parsePage("docs/a.md", []byte("# The `Retry` rule, in short\n## Twice\n## Twice\n"+
		"[1](#the-retry-rule-in-short) [2](a.md#twice-1) [3](../cmd) [4](https://example.com/x) `[5](code)`\n\n"+
		"| a |\n| - |\n| [6](b.md) |\n\n[7](a.md#thrice) ![8](gone.png) <img src=\"lost.svg\">\n"))
	s := newSite([]string{"docs/a.md", "cmd/backstop/main.go"}, []page{p})
	broken := slices.DeleteFunc(p.links, func(link string) bool { return s.follow(p.name, link) == nil })
	if want := []string{"b.md", "a.md#thrice", "gone.png", "lost.svg"}; !slices.Equal(broken, want) {
		t.Errorf("broken links: %q, want %q", broken, want)
	}
}
