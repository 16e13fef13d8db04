package outside_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"

	"github.com/backstop/backstop/e2e/internal/repo"
)

const version = "v0.1.0"

// offline is the environment of a go command that reaches no network. It gets
// modules from the given proxies, and then from this machine's module cache.
func offline(t *testing.T, proxies string) []string {
	cache := repo.Run(t, "", nil, "go", "env", "GOMODCACHE")
	return []string{
		"GOPROXY=" + proxies + "file://" + filepath.Join(cache, "cache", "download"),
		"GOENV=off", "GOPRIVATE=", "GONOPROXY=", "GOSUMDB=off", "GOWORK=off", "GOTOOLCHAIN=local",
		"GOFLAGS=-modcacherw -trimpath", "GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_NOSYSTEM=1",
	}
}

// copyTree copies the work tree, so that what is not yet committed is tested too.
func copyTree(t *testing.T) string {
	dir := t.TempDir()
	for _, name := range repo.Files(t) {
		repo.Write(t, filepath.Join(dir, name), repo.Read(t, name))
	}
	return dir
}

// fromGit tags a repository, and has Git take its URL for the module's own.
func fromGit(t *testing.T) []string {
	dir, env := copyTree(t), offline(t, "")
	for _, args := range [][]string{
		{"init"},
		{"add", "."},
		{"-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "Release"},
		{"tag", version},
	} {
		repo.Run(t, dir, env, "git", args...)
	}
	return append(env, "GONOPROXY="+repo.Module, "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+dir+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+repo.Module)
}

// fromZip lays out a module proxy that holds the one release.
func fromZip(t *testing.T) []string {
	var archive bytes.Buffer
	must(t, zip.CreateFromDir(&archive, module.Version{Path: repo.Module, Version: version}, copyTree(t)))
	proxy := t.TempDir()
	for name, content := range map[string][]byte{
		"list":            []byte(version + "\n"),
		version + ".info": []byte(`{"Version":"` + version + `"}`),
		version + ".mod":  repo.Read(t, "go.mod"),
		version + ".zip":  archive.Bytes(),
	} {
		repo.Write(t, filepath.Join(proxy, repo.Module, "@v", name), content)
	}
	return offline(t, "file://"+proxy+",")
}

// install builds the shop in an empty module, and the CLI. It returns the
// directory that holds both programs.
func install(t *testing.T, env []string) string {
	dir, bin := t.TempDir(), t.TempDir()
	// A module cache of its own keeps the made-up release out of the real one.
	env = append(env, "GOMODCACHE="+t.TempDir(), "GOBIN="+bin)
	must(t, os.CopyFS(dir, os.DirFS("testdata/shop")))
	for _, args := range [][]string{
		{"mod", "init", "example.com/shop"},
		{"get", repo.Module},
		{"get", "."}, // Unlike go mod tidy, it needs nothing that only other modules' tests use.
		{"install", "-buildvcs=false", "."},
		{"install", repo.Module + "/cmd/backstop@latest"},
	} {
		repo.Run(t, dir, env, "go", args...)
	}
	return bin
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
