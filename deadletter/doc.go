// Package deadletter looks at parked messages and deals with them: it filters,
// groups, replays, edits, discards, exports and imports. It is what the backstop
// command and the web console are made of, and works on any adapter.
//
// A [Queue] names the dead-letter queue, and a [Filter] the messages in it. Every
// operation streams through the messages that were there when it began, and hands
// back in order those that it does not remove. A message is removed only once it
// is safe elsewhere, so an operation that is cut short, even by the death of the
// process, can leave a duplicate but never a gap.
//
// [Message.Key] names one message and [Cause.Key] one kind of failure. Both
// derive from content alone, so they hold from one reading to the next.
//
// All that a message says, its error and headers included, comes from whoever
// could publish it. Escape it before it reaches a page or a terminal.
package deadletter
