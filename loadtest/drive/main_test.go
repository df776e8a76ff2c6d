package drive

import (
	"testing"

	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

func TestMain(m *testing.M) {
	testbed.PrepareSimulatedClock()
	m.Run()
}
