package docs

import (
	"fmt"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"

	"github.com/backstop/backstop/e2e/internal/repo"
)

// known are other modules' packages that a fragment may use with no import, and
// the choice where standard packages share a name.
var known = map[string]string{
	"amqp":        "github.com/ThreeDotsLabs/watermill-amqp/v2/pkg/amqp",
	"amqp091":     "github.com/rabbitmq/amqp091-go",
	"gochannel":   "github.com/ThreeDotsLabs/watermill/pubsub/gochannel",
	"message":     "github.com/ThreeDotsLabs/watermill/message",
	"otel":        "go.opentelemetry.io/otel",
	"pgx":         "github.com/jackc/pgx/v5",
	"pgxpool":     "github.com/jackc/pgx/v5/pgxpool",
	"rand":        "crypto/rand",
	"redis":       "github.com/redis/go-redis/v9",
	"redisstream": "github.com/ThreeDotsLabs/watermill-redisstream/pkg/redisstream",
	"template":    "text/template",
	"watermill":   "github.com/ThreeDotsLabs/watermill",
}

func importable(t *testing.T) map[string]string {
	byName := map[string]string{}
	hidden := regexp.MustCompile(`\b(internal|vendor|cmd|examples)/|/v\d+$`)
	for pkg := range strings.FieldsSeq(repo.Run(t, repo.Root(t), nil, "go", "list", "-e", "-find", "std", "./...")) {
		if !hidden.MatchString(pkg) {
			byName[path.Base(pkg)] = pkg
		}
	}
	maps.Copy(byName, known)
	return byName
}

// sources returns a page's Go files, by their paths below the page's own directory.
func sources(p page, importable map[string]string) map[string]string {
	files := map[string]string{}
	parts := fragments{page: p.name}
	var dir, pkg string
	for _, b := range p.code {
		clause, err := parser.ParseFile(token.NewFileSet(), "", b.text, parser.PackageClauseOnly)
		if err != nil {
			parts.add(b)
			continue
		}
		if clause.Name.Name != pkg || strings.Contains(b.text, "\nfunc main()") {
			dir, pkg = fmt.Sprint("line", b.line), clause.Name.Name
		}
		files[fmt.Sprintf("%s/line%d.go", dir, b.line)] = placed(p.name, b)
	}
	files["fragments/page.go"] = parts.file(importable)
	return files
}

// compile type-checks the pages' code in a module of its own, which like a user's
// cannot import internal packages, and returns the errors.
func compile(t *testing.T, pages []page) (problems []string) {
	dir, root, byName := t.TempDir(), repo.Root(t), importable(t)
	for i, p := range pages {
		for name, source := range sources(p, byName) {
			repo.Write(t, filepath.Join(dir, fmt.Sprint("page", i), name), []byte(source))
		}
	}
	env := []string{"GOWORK=" + filepath.Join(dir, "go.work"), "GOFLAGS=-buildvcs=false -trimpath"}
	repo.Run(t, dir, nil, "go", "mod", "init", "example.com/manual")
	repo.Run(t, dir, env, "go", "work", "init", ".", root, filepath.Join(root, "e2e"))
	loaded, err := packages.Load(&packages.Config{
		Context: t.Context(), Dir: dir, Env: append(os.Environ(), env...),
		Mode: packages.NeedName | packages.NeedTypes | packages.NeedSyntax,
	}, "./...")
	if err != nil || len(loaded) < len(pages) {
		t.Fatalf("loaded %d packages for %d pages: %v", len(loaded), len(pages), err)
	}
	unused := regexp.MustCompile(`(declared|imported)( as \w+)? and not used`)
	for _, pkg := range loaded {
		for _, e := range pkg.Errors {
			// The go command repeats, under the package's name, what the type checker says.
			repeated := e.Kind == packages.ListError && strings.HasPrefix(e.Msg, "# "+pkg.PkgPath) && len(pkg.Errors) > 1
			excused := path.Base(pkg.PkgPath) == "fragments" && unused.MatchString(e.Msg)
			if !repeated && !excused {
				problems = append(problems, strings.TrimPrefix(e.Error(), "/"))
			}
		}
	}
	return problems
}

func TestGoBlocksCompile(t *testing.T) {
	t.Parallel()
	for _, problem := range compile(t, pages(t)) {
		t.Error(problem)
	}
}

func TestMistakesAreReportedAtTheirLines(t *testing.T) {
	t.Parallel()
	fenced := func(name, text string) page { return parsePage(name, []byte(strings.ReplaceAll(text, "'''", "```"))) }
	problems := compile(t, []page{
		fenced("good.md", "<!-- go: var ctx context.Context -->\n\n'''go\nfunc one() int { return 1 }\n\nn, idle := one(), 0\n'''\n"+
			"'''go\nn := n + 1\nreturn n, ctx.Err()\n'''\n'''go\npackage main\nfunc main() {}\n'''\n'''go\npackage main\nvar _ = main\n'''\n"),
		fenced("field.md", "# Title\n\n'''go\ntype T int\n\n_ = middleware.Retry{Tries: 3}\n'''\n"),
		fenced("syntax.md", "'''go\nx := := 1\n'''\n"),
		fenced("whole.md", "'''go\npackage main\n\nimport \"os\"\n\nfunc main() {}\n'''\n"),
	})
	for _, want := range []string{"field.md:6", "syntax.md:2", "whole.md:4"} {
		if !slices.ContainsFunc(problems, func(p string) bool { return strings.HasPrefix(p, want) }) {
			t.Errorf("nothing was reported at %s: %q", want, problems)
		}
	}
	if strings.Contains(strings.Join(problems, "\n"), "good.md") {
		t.Errorf("good.md was blamed: %q", problems)
	}
}
