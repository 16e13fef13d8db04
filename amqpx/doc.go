// Package amqpx is Backstop's adapter for RabbitMQ 3.10 and later.
//
// [Dial] returns a [Broker], which is a Watermill publisher and subscriber. It
// sets up a topology, keeps its connections alive, and carries out the verdicts
// of middleware: a failed message waits in the broker for its retry, or is parked
// in a dead-letter queue with the reason on it. A publish that returns nil was
// confirmed by the broker and reached a queue.
//
// [Marshaler] and [StockConfig] let the publishers and subscribers of
// watermill-amqp work beside it. See docs/rabbitmq.md for the rest.
package amqpx
