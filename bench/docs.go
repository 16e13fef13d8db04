package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The results go between these lines of the page.
const (
	page       = "performance.md"
	openMarker = "<!-- results: written by scripts/bench -docs docs -->\n"
	shutMarker = "<!-- end of results -->\n"
)

func readPage(dir string) (before, after string, err error) {
	path := filepath.Join(dir, page)
	text, err := os.ReadFile(path)
	if err != nil {
		return "", "", err
	}
	before, rest, _ := strings.Cut(string(text), openMarker)
	_, after, found := strings.Cut(rest, shutMarker)
	if !found {
		return "", "", fmt.Errorf("%s needs the lines %q and %q around its results", path, strings.TrimSpace(openMarker), strings.TrimSpace(shutMarker))
	}
	return before, after, nil
}

func writeDocs(dir, results, svg string) error {
	before, after, err := readPage(dir)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Join(dir, "img"), 0o755); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "img", "performance.svg"), []byte(svg), 0o644); err != nil {
		return err
	}
	const image = "![Messages a second, by workload and contender](img/performance.svg)\n\n"
	return os.WriteFile(filepath.Join(dir, page), []byte(before+openMarker+image+results+shutMarker+after), 0o644)
}
