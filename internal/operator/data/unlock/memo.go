package unlock

import (
	"sync"

	lru "github.com/hashicorp/golang-lru/v2"
)

// memoSize bounds a memo. Under KMS v1 no two objects share a data key.
const memoSize = 4096

// Memo remembers recent answers, failures too. Concurrent callers share one call.
type Memo[K comparable, V any] struct {
	answers *lru.Cache[K, func() (V, error)]
}

// NewMemo returns an empty Memo.
func NewMemo[K comparable, V any]() Memo[K, V] {
	answers, _ := lru.New[K, func() (V, error)](memoSize) // The size is positive.
	return Memo[K, V]{answers}
}

// Get calls ask unless it remembers the answer for key.
func (m Memo[K, V]) Get(key K, ask func() (V, error)) (V, error) {
	if answer, known := m.answers.Get(key); known {
		return answer()
	}
	answer := sync.OnceValues(ask)
	if earlier, known, _ := m.answers.PeekOrAdd(key, answer); known {
		return earlier()
	}
	return answer()
}
