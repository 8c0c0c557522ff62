package protocol

import (
	"encoding/json"
	"errors"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	module      = "github.com/cacheproxy/cacheproxy"
	thisPackage = module + "/internal/protocol"
)

type listedPackage struct {
	ImportPath, Dir, Export string
	GoFiles, Deps           []string
}

func listPackages(t *testing.T) (all []listedPackage) {
	cmd := exec.CommandContext(t.Context(), "go", "list", "-deps", "-export", "-json=ImportPath,Dir,Export,GoFiles,Deps", module+"/internal/...")
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	for decoder := json.NewDecoder(strings.NewReader(string(out))); err == nil; {
		var p listedPackage
		if err = decoder.Decode(&p); err == nil {
			all = append(all, p)
		}
	}
	if !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	return all
}

// What code needs to know of a command belongs in its row of the table, as a trait.
// Elsewhere its name is only text.
func TestOnlyTheTablesKnowACommandByName(t *testing.T) {
	t.Parallel()
	packages, fset := listPackages(t), token.NewFileSet()
	config := types.Config{Importer: importer.ForCompiler(fset, "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(packages[slices.IndexFunc(packages, func(p listedPackage) bool { return p.ImportPath == path })].Export)
	})}
	self, err := config.Importer.Import(thisPackage)
	if err != nil {
		t.Fatal(err)
	}
	field, _, _ := types.LookupFieldOrMethod(self.Scope().Lookup("Command").Type(), false, self, "Name")
	uses := 0
	for _, p := range packages {
		if !slices.Contains(p.Deps, thisPackage) || strings.HasPrefix(p.ImportPath, thisPackage) {
			continue
		}
		var files []*ast.File
		for _, name := range p.GoFiles {
			file, err := parser.ParseFile(fset, filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
			files = append(files, file)
		}
		info := &types.Info{Defs: map[*ast.Ident]types.Object{}, Uses: map[*ast.Ident]types.Object{}}
		if _, err := config.Check(p.ImportPath, fset, files, info); err != nil {
			t.Fatal(err)
		}
		for _, object := range info.Uses {
			if object == field {
				uses++
			}
		}
		for _, file := range files {
			for _, use := range decidingUses(file, info, field) {
				t.Errorf("%s: this goes by a command's name; give the command a trait", fset.Position(use.Pos()))
			}
		}
	}
	if uses == 0 {
		t.Error("found no use of a command's name at all")
	}
}

// decidingUses finds where field, or a variable set from it, is compared, switched on,
// looked up in a map, or given to package strings or slices.
func decidingUses(file *ast.File, info *types.Info, field types.Object) (uses []ast.Expr) {
	names := map[types.Object]bool{field: true}
	isName := func(expr ast.Expr) bool {
		if selector, ok := expr.(*ast.SelectorExpr); ok {
			expr = selector.Sel
		}
		ident, ok := expr.(*ast.Ident)
		return ok && names[info.Uses[ident]]
	}
	ast.Inspect(file, func(node ast.Node) bool {
		var deciding []ast.Expr
		switch node := node.(type) {
		case *ast.AssignStmt:
			for i, value := range node.Rhs {
				if variable, ok := node.Lhs[i].(*ast.Ident); ok && isName(value) {
					names[info.ObjectOf(variable)] = true
				}
			}
		case *ast.BinaryExpr:
			if node.Op != token.ADD {
				deciding = []ast.Expr{node.X, node.Y}
			}
		case *ast.SwitchStmt:
			deciding = []ast.Expr{node.Tag}
		case *ast.IndexExpr:
			deciding = []ast.Expr{node.Index}
		case *ast.CallExpr:
			if callee := types.ExprString(node.Fun); strings.HasPrefix(callee, "strings.") || strings.HasPrefix(callee, "slices.") {
				deciding = node.Args
			}
		}
		uses = append(uses, deciding...)
		return true
	})
	return slices.DeleteFunc(uses, func(use ast.Expr) bool { return !isName(use) })
}
