package docs

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path"
	"regexp"
	"strings"
)

// fragments gathers a page's incomplete blocks into one Go file.
type fragments struct {
	page                              string
	imports, declarations, statements strings.Builder
	depth                             int
}

var opensDeclaration = regexp.MustCompile(`^(import |type |func \w|func \([^)]*\) \w+\()`)

func parseDeclarations(code string) (*ast.File, error) {
	return parser.ParseFile(token.NewFileSet(), "", "package p;"+code, parser.SkipObjectResolution)
}

// placed makes the compiler report b's lines as those of its page.
func placed(page string, b block) string {
	return fmt.Sprintf("//line /%s:%d\n%s", page, b.line, b.text)
}

// add takes the declarations out of b, and treats the rest as statements.
func (f *fragments) add(b block) {
	_, err := parseDeclarations(b.text)
	onlyDeclarations := err == nil
	var rest, open string
	for i, line := range strings.SplitAfter(b.text, "\n") {
		if open == "" && !onlyDeclarations && !opensDeclaration.MatchString(line) {
			rest += line
			continue
		}
		open += line
		if file, err := parseDeclarations(open); err == nil {
			to := &f.declarations
			if len(file.Imports) > 0 {
				to = &f.imports
			}
			lines := strings.Count(open, "\n")
			to.WriteString(placed(f.page, block{open, b.line + i + 1 - lines}))
			rest += strings.Repeat("\n", lines)
			open = ""
		}
	}
	if rest += open; strings.TrimSpace(rest) != "" {
		// Each block is a function inside the one before, whose variables it sees.
		fmt.Fprintf(&f.statements, "var _ = func() (%s) {\n%s", strings.Repeat("_ any,", results(rest)), placed(f.page, block{rest, b.line}))
		f.depth++
	}
}

// results is how many values the statements return.
func results(statements string) (n int) {
	file, err := parseDeclarations("func _() {\n" + statements + "}")
	if err != nil {
		return 0
	}
	ast.Inspect(file, func(node ast.Node) bool {
		if r, ok := node.(*ast.ReturnStmt); ok {
			n = max(n, len(r.Results))
		}
		_, nested := node.(*ast.FuncLit)
		return !nested
	})
	return n
}

// file returns the source, with those of the importable packages that it seems to use.
func (f *fragments) file(importable map[string]string) string {
	body := f.imports.String() + f.declarations.String() + f.statements.String() + strings.Repeat("panic(0)\n}\n", f.depth)
	file, _ := parseDeclarations(body) // The compiler reports the errors.
	taken := declared(file)
	head := "package page\n"
	for node := range ast.Preorder(file) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			if x, ok := selector.X.(*ast.Ident); ok && !taken[x.Name] && importable[x.Name] != "" {
				taken[x.Name] = true
				head += fmt.Sprintf("import %s %q\n", x.Name, importable[x.Name])
			}
		}
	}
	return head + body
}

// declared returns the names at a file's top level.
func declared(file *ast.File) map[string]bool {
	names := map[string]bool{}
	for _, spec := range file.Imports {
		if spec.Name != nil {
			names[spec.Name.Name] = true
		} else {
			names[path.Base(majorVersion.ReplaceAllString(strings.Trim(spec.Path.Value, `"`), ""))] = true
		}
	}
	for _, declaration := range file.Decls {
		switch d := declaration.(type) {
		case *ast.FuncDecl:
			if d.Recv == nil {
				names[d.Name.Name] = true
			}
		case *ast.GenDecl:
			for _, spec := range d.Specs {
				if values, ok := spec.(*ast.ValueSpec); ok {
					for _, name := range values.Names {
						names[name.Name] = true
					}
				}
			}
		}
	}
	return names
}

var majorVersion = regexp.MustCompile(`/v\d+$`)
