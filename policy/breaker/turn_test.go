package breaker

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestLateRepliesDoNotCostACallItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newPacer()
		for range 30 {
			p.answered(p.current().Window, true)
			time.Sleep(10 * time.Millisecond)
		}
		began := time.Now()
		for range 3 {
			ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
			_, err := p.turn(ctx, false, 2500*time.Millisecond)
			cancel()
			if err != nil {
				t.Fatal(err)
			}
		}
		if time.Since(began) == 0 {
			t.Error("the calls were not paced")
		}
	})
}
