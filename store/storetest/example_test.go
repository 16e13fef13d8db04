package storetest_test

import (
	"testing"

	"github.com/backstop/backstop/store"
	"github.com/backstop/backstop/store/storetest"
)

func ExampleRun() {
	// In your store's tests, as func TestContract(t *testing.T):
	_ = func(t *testing.T) {
		storetest.Run(t, store.NewMemory())
	}
}
