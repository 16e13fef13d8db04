package console_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/backstop/backstop/broker"
	"github.com/backstop/backstop/broker/memory"
	"github.com/backstop/backstop/deadletter/console"
)

func Example() {
	topology := broker.Topology{Queues: []broker.Queue{{Name: "orders.process"}}}
	b := memory.New(topology) // or amqpx.Dial
	c, err := console.New(console.Config{Broker: b, Topology: topology, ArchiveDir: "/var/lib/orders/exports"})
	if err != nil {
		log.Fatal(err)
	}
	defer b.Close()
	defer c.Close()

	mux := http.NewServeMux()
	mux.Handle("/admin/dead-letters", c)
	server := httptest.NewServer(mux)
	defer server.Close()

	if response, err := server.Client().Get(server.URL + "/admin/dead-letters"); err == nil {
		fmt.Println(response.Status)
		response.Body.Close()
	}
	// Output: 200 OK
}
