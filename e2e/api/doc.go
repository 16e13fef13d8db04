// Package api tests that programs written against a release keep working: the
// exported Go names, the command line and the console's links.
//
// The first two are compared with the baseline under testdata. A removal or an
// incompatible change fails, and so does an addition until it is recorded:
//
//	go test -C e2e ./api -record
//
// That records a break as well, so review the diff: no line should go away.
package api
