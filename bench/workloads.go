package main

const (
	backstop = "backstop"
	bare     = "bare"
	tuned    = "watermill-tuned"
	defaults = "watermill-defaults"

	workers = 64
)

func workloads() []workload {
	faster := func(peer string, times float64) target { return target{rate, backstop, peer, times} }
	return []workload{{
		name: "redis", title: "Redis claim and done mark",
		consumes: true, marks: true, charted: true, shown: []measure{rate, markBytes},
		contenders: []contender{
			{backstop, 60_000, backstopRedis},
			{bare, 60_000, bareRedis},
			{tuned, 60_000, tuning{workers, 1024}.redis},
			{defaults, 3_000, untuned.redis},
		},
		targets: []target{faster(bare, 1.7), faster(tuned, 2.4)},
	}, {
		name: "empty", title: "Empty handler, no store",
		consumes: true, charted: true,
		contenders: []contender{
			{backstop, 80_000, backstopEmpty},
			{bare, 80_000, bareEmpty},
			{tuned, 80_000, tuning{1, 256}.empty},
			{defaults, 3_000, untuned.empty},
		},
		targets: []target{faster(bare, 1.1)},
	}, {
		name: "slow", title: "5 ms handler",
		consumes: true, charted: true,
		contenders: []contender{
			{backstop, 30_000, backstopSlow},
			{bare, 30_000, bareSlow},
			{tuned, 30_000, tuning{workers, 256}.slow},
			{defaults, 200, untuned.slow},
		},
		targets: []target{faster(bare, 0.98)},
	}, {
		name: "publish", title: "Confirmed publish, 64 callers",
		publishes: true, charted: true,
		contenders: []contender{
			{backstop, 60_000, backstopPublish},
			{bare, 60_000, barePublish},
			{tuned, 60_000, tuning{parallel: workers}.publish},
			{defaults, 1_000, untuned.publish},
		},
		targets: []target{faster(bare, 0.95)},
	}, {
		name: "publish-many", title: "Confirmed publish, many messages a call",
		publishes: true,
		contenders: []contender{
			{backstop, 80_000, backstopPublishMany},
			{bare, 80_000, barePublishWindow},
		},
		targets: []target{faster(bare, 0.9)},
	}, {
		name: "orders", title: "Claim, decode, confirmed event, done mark",
		consumes: true, marks: true, events: true, charted: true,
		contenders: []contender{
			{backstop, 30_000, backstopOrders},
			{bare, 30_000, bareOrders},
			{tuned, 30_000, tuning{workers, 1024}.orders},
			{defaults, 600, untuned.orders},
		},
		targets: []target{faster(tuned, 1.5)},
	}, {
		// Watermill's sizes are whole waves of waits, so that none is half empty, and
		// its prefetch of 1 keeps messages from queueing behind one that waits.
		name: "retry", title: "One message in ten fails once and waits 1 s",
		consumes: true, cold: true, charted: true,
		contenders: []contender{
			{backstop, 60_000, backstopRetry},
			{tuned, 5 * failEvery * workers, tuning{workers, workers}.retry},
			{defaults, 2 * failEvery, untuned.retry},
		},
		targets: []target{faster(tuned, 10)},
	}, {
		name: "latency", title: "Publish to handler at 100 a second, with a Redis claim",
		publishes: true, consumes: true, marks: true, shown: []measure{p50, p99},
		contenders: []contender{
			{backstop, 800, backstopLatency},
			{bare, 800, bareLatency},
		},
		targets: []target{{p50, backstop, bare, 1.2}, {p99, backstop, bare, 1.2}},
	}, {
		name: "exporter", title: "Empty handler, exporting traces",
		consumes: true,
		contenders: []contender{
			{"backstop-1%", 80_000, backstopSampling(0.01)},
			{"backstop-100%", 80_000, backstopSampling(1)},
		},
	}, {
		name: "batch", title: "Batches of 100, 5 ms a call",
		consumes: true,
		contenders: []contender{
			{backstop, 30_000, backstopBatch},
			{"backstop-single", 200, backstopSingle},
		},
		targets: []target{faster("backstop-single", 20)},
	}, {
		name: "postgres", title: "Inbox, one write and outbox in a transaction",
		consumes: true, rows: true,
		contenders: []contender{
			{backstop, 12_000, backstopLedger},
			{bare, 12_000, bareLedger},
		},
		targets: []target{faster(bare, 0.9)},
	}, {
		name: "memory", title: "Working off a backlog, with Redis",
		consumes: true, marks: true, once: true, shown: []measure{rate, peakMemory},
		contenders: []contender{
			{"backstop-short", 100_000, backstopRedis},
			{"backstop-long", 1_000_000, backstopRedis},
		},
		targets: []target{
			{peakMemory, "backstop-long", "", 64},
			// A longer run meets a higher peak by chance, hence the allowance.
			{peakMemory, "backstop-long", "backstop-short", 1.1},
		},
	}}
}
