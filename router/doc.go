// Package router runs handlers on the messages of any Watermill subscriber.
//
// A handler is a plain function, made into a [Handler] by [Consume], [Transform],
// [Batch] or [Raw], and combined with others by [Dispatch]. A [Route] joins it to
// a queue. [Router.Run] checks all routes, serves them with a bounded number of
// workers, and drains them when its context ends.
//
// A nil error acknowledges the message. What follows any other is for package
// middleware to decide, unless the handler says so with [Permanent], [RetryAfter]
// or [Postpone]. With no decision, the message is delivered again.
package router
