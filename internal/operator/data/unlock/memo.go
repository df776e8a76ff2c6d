package unlock

import (
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
)

// memoSize bounds a memo. Under KMS v1 no two objects share a data key.
const memoSize = 4096

// memo remembers recent answers, failures too. Concurrent callers share one call.
type memo[K comparable, V any] struct {
	answers *lru.Cache[K, func() (V, error)]
}

func newMemo[K comparable, V any]() memo[K, V] {
	answers, _ := lru.New[K, func() (V, error)](memoSize) // The size is positive.
	return memo[K, V]{answers}
}

func (m memo[K, V]) get(key K, ask func() (V, error)) (V, error) {
	if answer, known := m.answers.Get(key); known {
		return answer()
	}
	answer := sync.OnceValues(ask)
	if earlier, known, _ := m.answers.PeekOrAdd(key, answer); known {
		return earlier()
	}
	return answer()
}
