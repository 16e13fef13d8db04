// Package memory is a broker in the process that behaves like RabbitMQ, for
// tests and examples. It takes the same topology as package amqpx and runs the
// same code for waiting, parking and publishing, so that swapping one for the
// other changes one line.
//
// It routes through topic, direct, fanout and headers exchanges, shares a queue
// among consumers, redelivers what they leave unsettled, and applies delivery
// limits, TTLs, length limits and the consumer timeout. Objects that the topology
// only verifies or leaves alone exist from the start, as if their owner had
// declared them. It has no accounts, policies or outages, and keeps nothing once
// it is closed.
//
// A broker that is created and closed inside [testing/synctest.Test] runs on the
// bubble's clock, where an hour of backoff passes at once.
package memory
