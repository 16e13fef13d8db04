// Package trouble keeps track of what is wrong at the moment, for health checks,
// and logs each problem when it begins and when it ends.
package trouble

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
)

// List is a set of problems, each known by a sentence that describes it.
type List struct {
	logger   *slog.Logger
	mu       sync.Mutex
	problems map[string]*problem
}

type problem struct {
	cause     error
	sufferers int
}

// NewList returns an empty list.
func NewList(logger *slog.Logger) *List {
	return &List{logger: logger, problems: map[string]*problem{}}
}

// Set records the latest cause of a problem. A nil cause ends the problem.
func (l *List) Set(what string, cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.set(what, cause)
}

func (l *List) set(what string, cause error) {
	p := l.problems[what]
	switch {
	case cause != nil && p != nil:
		p.cause = cause
	case cause != nil:
		l.problems[what] = &problem{cause: cause}
		l.logger.Error(what, "error", cause)
	case p != nil:
		delete(l.problems, what)
		l.logger.Info("recovered", "from", what)
	}
}

// Join is Set for a problem that many may have at once. It lasts until each of
// them has called leave.
func (l *List) Join(what string, cause error) (leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.set(what, cause)
	p := l.problems[what]
	p.sufferers++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if p.sufferers--; p.sufferers == 0 {
			l.set(what, nil)
		}
	}
}

// Err returns the problems, or nil.
func (l *List) Err() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var errs []error
	for _, what := range slices.Sorted(maps.Keys(l.problems)) {
		errs = append(errs, fmt.Errorf("%s: %w", what, l.problems[what].cause))
	}
	return errors.Join(errs...)
}
