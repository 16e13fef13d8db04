package main

import (
	"testing"

	"github.com/backstop/backstop/broker"
)

func TestStatusCountsWithOrWithoutTheManagementAPI(t *testing.T) {
	t.Parallel()
	s := newShop(t, broker.DeadLetter{})
	s.fill(3, 0)
	s.park(broker.Envelope{RoutingKey: workQueue})
	const table = `QUEUE           READY  UNACKED  WAITING  SUSPECT  PARKED  CONSUMERS  DEAD-LETTER QUEUE
orders.process  1      0        0        0        3       0          orders.failed
`
	s.run(t, "status").want(exitOK, table)
	s.run(t, "status", failedQueue, "--json").want(exitOK, `{"queue":"orders.process","ready":1,`, `"parked":3`)
	s.run(t, "status", "absent").want(exitNotFound, `"absent"`)

	delete(s.env, "BACKSTOP_MANAGEMENT_URL")
	s.run(t, "status", "--topology", topologyFile(t, shopTopology)).want(exitOK, table)
	s.run(t, "status", "--topology", topologyFile(t, `{"queues":[{"name":"absent"}]}`)).want(exitOK, "absent  missing")
}
