// Registers buffers of Go's heap while the runtime gives that heap's pages back to the kernel.
//
// Usage: heap MONITOR      the status is STALE if a pin had the wrong byte
package main

// #include <sys/prctl.h>
// #include "pinned.h"
// static void without_huge_pages(void) { CHECK_OK(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0)); }
import "C"

import (
	"log"
	"os"
	"runtime/debug"
	"sync"
	"unsafe"
)

const (
	workers = 4
	rounds  = 100
	block   = 256 << 10
)

func newBuffer() *C.char {
	return (*C.char)(unsafe.Pointer(&make([]byte, block)[0]))
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: heap MONITOR")
	}
	// A pin is charged for a whole huge page, and a few would fill an ordinary memlock limit.
	C.without_huge_pages()
	monitor := os.Args[1]
	C.open_cache(C.CString(monitor))

	// Caching nothing would be another way to pass, and is right only for hooks alone.
	if cached := C.is_cached(newBuffer()) != 0; cached != (monitor != "hooks") {
		log.Fatalf("the heap is cached: %v", cached)
	}

	var group sync.WaitGroup
	for worker := 0; worker < workers; worker++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for round := 0; round < rounds; round++ {
				C.transfer(newBuffer())
				debug.FreeOSMemory()
			}
		}()
	}
	group.Wait()
	C.close_cache()
}
