package console

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/backstop/backstop/deadletter"
)

// archiving gives work a new export file, and removes it if it stays empty.
func (c *Console) archiving(j *job, work func(deadletter.Archive) (deadletter.Report, error)) (deadletter.Report, error) {
	name := fmt.Sprintf("%s-%s-%s-%s.jsonl", fileName(j.Target.Queue), j.Action, j.Started.UTC().Format("20060102T150405Z"), j.ID[:6])
	file, err := createDurably(filepath.Join(c.config.ArchiveDir, name))
	if err != nil {
		return deadletter.Report{}, fmt.Errorf("nothing was changed, since the export cannot be written: %w", err)
	}
	j.update(func(s *jobState) { s.Archive = file.Name() })
	report, err := work(file)
	info, statErr := file.Stat()
	err = errors.Join(err, file.Close())
	if statErr == nil && info.Size() == 0 && os.Remove(file.Name()) == nil {
		j.update(func(s *jobState) { s.Archive = "" })
	}
	return report, err
}

func fileName(queue string) string {
	const safe = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-"
	return strings.TrimLeft(strings.Map(func(r rune) rune {
		if strings.ContainsRune(safe, r) {
			return r
		}
		return '_'
	}, queue[:min(len(queue), 100)]), ".-")
}

// createDurably syncs the directory too, or a power cut could lose the file's name.
func createDurably(path string) (*os.File, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil || runtime.GOOS == "windows" {
		return file, err
	}
	dir, err := os.Open(filepath.Dir(path))
	if err == nil {
		err = errors.Join(dir.Sync(), dir.Close())
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func (v *visit) download(archive string) error {
	file, err := os.Open(archive)
	if err != nil {
		return refusal{status: http.StatusNotFound, Title: "No export", Text: "This change wrote none, or the file has been moved."}
	}
	defer file.Close()
	v.attach(filepath.Base(archive))
	_, _ = io.Copy(v.w, file) // Nobody is left to tell of an error.
	return nil
}
