package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"time"
)

// archive is a new export file that only its owner can read. It never replaces a
// file, which may hold the only copy of discarded messages.
type archive struct {
	*os.File
}

var unsafeInFileName = regexp.MustCompile(`[^A-Za-z0-9._-]+|^[.-]`)

// createArchive names the file for the queue and the time if path is empty.
func createArchive(path, queue, what string) (archive, error) {
	if path == "-" {
		return archive{}, usageError("--output must be a file: a pipe cannot promise to keep the messages")
	}
	if path == "" {
		path = fmt.Sprintf("%.100s-%s-%s.jsonl", unsafeInFileName.ReplaceAllString(queue, "_"), what, time.Now().UTC().Format("20060102T150405.000Z"))
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if errors.Is(err, fs.ErrExist) {
		return archive{}, fmt.Errorf("%s exists, and may hold the only copy of some messages: give --output a new name", path)
	}
	if err != nil {
		return archive{}, fmt.Errorf("cannot write the export: %w: choose another place with --output", err)
	}
	if err := syncDirectory(filepath.Dir(path)); err != nil {
		return archive{}, errors.Join(err, f.Close(), os.Remove(path))
	}
	return archive{f}, nil
}

// syncDirectory makes a new file's name survive a power cut.
func syncDirectory(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}

// finish closes the file, and removes it if it is empty.
func (a archive) finish() (kept bool, err error) {
	if info, err := a.Stat(); err == nil && info.Size() == 0 {
		return false, errors.Join(a.Close(), os.Remove(a.Name()))
	}
	return true, errors.Join(a.Sync(), a.Close())
}
