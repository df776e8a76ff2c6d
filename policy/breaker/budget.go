package breaker

import (
	"sync/atomic"

	"github.com/kmsgateway/kms-gateway/policy"
)

// retryBudget is a token bucket that only successes refill.
// It stops retries from multiplying the load on a backend that is failing.
type retryBudget struct{ lent atomic.Int64 }

// loan is what one call has taken from a budget.
type loan struct {
	budget   *retryBudget
	settings policy.Settings
	tokens   atomic.Int64
}

// extend takes the tokens for one retry, if the budget has them.
func (l *loan) extend() bool {
	cost := int64(l.settings.RetryCost)
	for {
		lent := l.budget.lent.Load()
		if lent+cost > int64(l.settings.RetryTokens) {
			return false
		}
		if l.budget.lent.CompareAndSwap(lent, lent+cost) {
			l.tokens.Add(cost)
			return true
		}
	}
}

// repay follows a success. One that needed no retry earns a token.
func (l *loan) repay() {
	tokens := max(l.tokens.Load(), 1)
	for {
		lent := l.budget.lent.Load()
		if lent == 0 || l.budget.lent.CompareAndSwap(lent, max(0, lent-tokens)) {
			return
		}
	}
}
