package api

import (
	"fmt"
	"go/format"
	"go/types"
	"maps"
	"slices"
	"strings"
)

// render writes a package's exported declarations as Go source with empty bodies.
// Unlike export data, that can be read in a diff and by any release of Go.
func render(pkg *types.Package) ([]byte, error) {
	r := renderer{pkg: pkg, imports: map[string]string{}}
	for _, name := range pkg.Scope().Names() {
		if object := pkg.Scope().Lookup(name); object.Exported() {
			r.declare(object)
		}
	}
	head := "package " + pkg.Name() + "\n\n"
	for _, name := range slices.Sorted(maps.Keys(r.imports)) {
		head += fmt.Sprintf("import %s %q\n", name, r.imports[name])
	}
	return format.Source([]byte(head + r.body.String()))
}

type renderer struct {
	pkg     *types.Package
	imports map[string]string // paths by name
	body    strings.Builder
}

func (r *renderer) qualify(other *types.Package) string {
	if other == r.pkg {
		return ""
	}
	name := other.Name()
	for r.imports[name] != "" && r.imports[name] != other.Path() {
		name += "_"
	}
	r.imports[name] = other.Path()
	return name
}

func (r *renderer) text(t types.Type) string { return types.TypeString(t, r.qualify) }

func (r *renderer) printf(format string, args ...any) { fmt.Fprintf(&r.body, format, args...) }

func (r *renderer) declare(object types.Object) {
	switch o := object.(type) {
	case *types.Const:
		kind := r.text(o.Type())
		if strings.HasPrefix(kind, "untyped ") {
			kind = ""
		}
		r.printf("\nconst %s %s = %s\n", o.Name(), kind, o.Val().ExactString())
	case *types.TypeName:
		if named, ok := o.Type().(*types.Named); ok && !o.IsAlias() {
			r.declareType(named)
			return
		}
		r.printf("\n%s\n", types.ObjectString(o, r.qualify))
	case *types.Func: // A generic one must have a body.
		r.printf("\n%s {}\n", types.ObjectString(o, r.qualify))
	default:
		r.printf("\n%s\n", types.ObjectString(o, r.qualify))
	}
}

func (r *renderer) declareType(t *types.Named) {
	r.printf("\ntype %s ", r.text(t))
	switch u := t.Underlying().(type) {
	case *types.Interface:
		r.printf("interface {\n")
		for m := range u.Methods() {
			r.printf("%s\n", r.signature(m))
		}
		r.printf("}\n")
		return
	case *types.Struct:
		r.fields(u)
	default:
		r.printf("%s\n", r.text(u))
	}

	receiver := t.Obj().Name()
	var params []string
	for p := range t.TypeParams().TypeParams() {
		params = append(params, p.Obj().Name())
	}
	if params != nil {
		receiver += "[" + strings.Join(params, ", ") + "]"
	}
	onValue := types.NewMethodSet(t)
	for m := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		if f := m.Obj().(*types.Func); f.Exported() {
			star := "*"
			if onValue.Lookup(r.pkg, f.Name()) != nil {
				star = ""
			}
			r.printf("\nfunc (%s%s) %s {}\n", star, receiver, r.signature(f))
		}
	}
}

func (r *renderer) signature(m *types.Func) string {
	return m.Name() + strings.TrimPrefix(r.text(m.Type()), "func")
}

func (r *renderer) fields(s *types.Struct) {
	r.printf("struct {\n")
	hidden := ""
	for f := range s.Fields() {
		switch {
		case f.Exported() && f.Embedded():
			r.printf("%s\n", r.text(f.Type()))
		case f.Exported():
			r.printf("%s %s\n", f.Name(), r.text(f.Type()))
		case !types.Comparable(f.Type()):
			hidden = "_ func() // not comparable\n"
		}
	}
	r.printf("%s}\n", hidden)
}
