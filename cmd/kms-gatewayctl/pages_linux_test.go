package main

import (
	"slices"
	"testing"
)

func TestOnlyUnchangedPagesOfFilesAreReleased(t *testing.T) {
	t.Parallel()
	const smaps = `1000-2000 r-xp 00000000 fe:00 7 /code
Anonymous: 0 kB
Swap: 0 kB
VmFlags: rd ex mr mw me
2000-3000 r--p 00001000 fe:00 7 /relocated
Anonymous: 4 kB
Swap: 0 kB
3000-4000 r--p 00002000 fe:00 7 /relocated and swapped out
Anonymous: 0 kB
Swap: 4 kB
4000-5000 rw-p 00003000 fe:00 7 /writable
Anonymous: 0 kB
Swap: 0 kB
5000-6000 r--p 00000000 00:00 0
Anonymous: 0 kB
Swap: 0 kB
`
	if got := cleanMappings(smaps); !slices.Equal(got, []mapping{{0x1000, 0x2000}}) {
		t.Errorf("got %x", got)
	}
}
