package middleware

import (
	"errors"
	"slices"
)

// Is returns a rule for [Retry] or [Breaker] that picks an error if it, or any
// of its causes, is one of targets.
func Is(targets ...error) func(error) bool {
	return func(err error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
}

// As is a rule for [Retry] or [Breaker] that picks an error if it, or any of its
// causes, has type E. Name it without calling it: As[*net.OpError].
func As[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

func picks(include, exclude func(error) bool, err error) bool {
	return (include == nil || include(err)) && (exclude == nil || !exclude(err))
}
