package brokertest

// Watch takes a testing.TB, so that a test can read the failures of another.
var Watch = watch
