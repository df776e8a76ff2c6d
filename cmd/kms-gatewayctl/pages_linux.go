package main

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// releaseStartupPages unmaps the program's clean pages. The initializers of all libraries have touched most of
// the file, and one command needs few of them again. The kernel maps those back from its cache.
func releaseStartupPages() {
	smaps, _ := os.ReadFile("/proc/self/smaps") // Without it the pages stay.
	for _, m := range cleanMappings(string(smaps)) {
		_, _, _ = unix.Syscall(unix.SYS_MADVISE, m.start, m.end-m.start, unix.MADV_DONTNEED)
	}
}

type mapping struct{ start, end uintptr }

// cleanMappings lists the read-only mappings of files in which no page was changed, as relocation does.
func cleanMappings(smaps string) (clean []mapping) {
	var current mapping
	var readOnlyFile bool
	for line := range strings.Lines(smaps) {
		switch fields := strings.Fields(line); {
		case len(fields) >= 5 && !strings.HasSuffix(fields[0], ":"):
			_, err := fmt.Sscanf(fields[0], "%x-%x", &current.start, &current.end)
			readOnlyFile = err == nil && (fields[1] == "r-xp" || fields[1] == "r--p") && fields[4] != "0"
		case len(fields) == 3 && (fields[0] == "Anonymous:" || fields[0] == "Swap:"):
			readOnlyFile = readOnlyFile && fields[1] == "0"
			if readOnlyFile && fields[0] == "Swap:" { // It is the later of the two.
				clean = append(clean, current)
			}
		}
	}
	return clean
}
