package api

import (
	"flag"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"

	"github.com/backstop/backstop/e2e/internal/repo"
)

var record = flag.Bool("record", false, "write the baseline afresh")

const (
	packagesDir = "testdata/go"
	broken      = "breaks programs"
	unrecorded  = "is not in the baseline (go test -C e2e ./api -record)"
)

func TestExportedNamesMatchTheBaseline(t *testing.T) {
	lib := load(t)
	if *record {
		must(t, os.RemoveAll(packagesDir))
		for _, pkg := range lib.Packages {
			source, err := render(pkg)
			must(t, err)
			name := strings.ReplaceAll(strings.TrimPrefix(pkg.Path(), repo.Module+"/"), "/", ".")
			repo.Write(t, filepath.Join(packagesDir, name+".txt"), source)
		}
	}
	for _, difference := range lib.compare(t, readBaseline(t)) {
		t.Error(difference)
	}
}

// Each case edits the baseline, so that today's library is a change from it.
func TestEachKindOfChangeIsTold(t *testing.T) {
	lib := load(t)
	for _, c := range []struct{ pkg, now, before, want string }{
		{"router", "func Permanent(", "func Fatal(", "Fatal: removed: this " + broken},
		{"router", "func Permanent(err error)", "func Permanent(err string)", "Permanent: changed"},
		{"router", "type JSON struct {", "type JSON struct { Strict bool", "JSON.Strict: removed"},
		{"router", "func (*Router) Ready", "func (Router) Ready", "Router.Ready: removed"},
		{"router", "\tContentType() string\n", "", "Codec.ContentType: added: this " + broken},
		{"router", "_ func() // not comparable", "", "old is comparable, new is not"},
		{"broker", `= "quorum"`, `= "raft"`, "Quorum: value changed"},
		{"store", "func NewMemory() *Memory {}", "", "NewMemory: added: this " + unrecorded},
		{"gone", "", "package gone", "gone: removed: this " + broken},
	} {
		sources, path := readBaseline(t), repo.Module+"/"+c.pkg
		sources[path] = strings.Replace(sources[path], c.now, c.before, 1)
		if got := strings.Join(lib.compare(t, sources), "\n"); !strings.Contains(got, c.want) {
			t.Errorf("want %q among the differences:\n%s", c.want, got)
		}
	}
}

// library is the packages that users can import, as they are now.
type library struct {
	apidiff.Module
	compiled types.Importer
}

func load(t *testing.T) library {
	list := func(args ...string) []string {
		return strings.Split(repo.Run(t, repo.Root(t), nil, "go", append([]string{"list"}, args...)...), "\n")
	}
	public := slices.DeleteFunc(list("-f", `{{if ne .Name "main"}}{{.ImportPath}}{{end}}`, "./..."), func(path string) bool {
		return path == "" || slices.Contains(strings.Split(path, "/"), "internal")
	})
	exports := map[string]string{}
	for _, line := range list(append([]string{"-export", "-deps", "-f", "{{.ImportPath}} {{.Export}}"}, public...)...) {
		path, file, _ := strings.Cut(line, " ")
		exports[path] = file
	}
	lib := library{Module: apidiff.Module{Path: repo.Module}}
	lib.compiled = importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) {
		if exports[path] == "" {
			return nil, fmt.Errorf("the library no longer uses %s", path)
		}
		return os.Open(exports[path])
	})
	for _, path := range public {
		pkg, err := lib.compiled.Import(path)
		must(t, err)
		lib.Packages = append(lib.Packages, pkg)
	}
	return lib
}

func (l library) compare(t *testing.T, sources map[string]string) (differences []string) {
	b := baseline{sources: sources, checked: map[string]*types.Package{}, others: l.compiled}
	old := apidiff.Module{Path: repo.Module}
	for _, path := range slices.Sorted(maps.Keys(sources)) {
		pkg, err := b.Import(path)
		must(t, err)
		old.Packages = append(old.Packages, pkg)
	}
	for _, change := range apidiff.ModuleChanges(&old, &l.Module).Changes {
		verdict := broken
		if change.Compatible {
			verdict = unrecorded
		}
		differences = append(differences, change.Message+": this "+verdict)
	}
	return differences
}

// readBaseline returns the recorded sources by import path.
func readBaseline(t *testing.T) map[string]string {
	files, err := os.ReadDir(packagesDir)
	must(t, err)
	sources := map[string]string{}
	for _, file := range files {
		source, err := os.ReadFile(filepath.Join(packagesDir, file.Name()))
		must(t, err)
		sources[repo.Module+"/"+strings.ReplaceAll(strings.TrimSuffix(file.Name(), ".txt"), ".", "/")] = string(source)
	}
	return sources
}

// baseline imports the recorded packages, and other modules' as they are now.
type baseline struct {
	sources map[string]string
	checked map[string]*types.Package
	others  types.Importer
}

func (b baseline) Import(path string) (*types.Package, error) {
	source, recorded := b.sources[path]
	switch {
	case b.checked[path] != nil:
		return b.checked[path], nil
	case !recorded && strings.HasPrefix(path, repo.Module+"/"):
		return nil, fmt.Errorf("an exported name uses a type of %s, which users cannot import", path)
	case !recorded:
		return b.others.Import(path)
	}
	fset := token.NewFileSet()
	file, err := parser.ParseFile(fset, path, source, parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	config := types.Config{Importer: b, IgnoreFuncBodies: true}
	b.checked[path], err = config.Check(path, fset, []*ast.File{file}, nil)
	return b.checked[path], err
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
