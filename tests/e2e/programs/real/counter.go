// Counts requests. Each has memory given back to the kernel, which must then read as zeroes.
package main

import (
	"bytes"
	"fmt"
	"net/http"
	"runtime"
	"runtime/debug"
)

func main() {
	var count int
	var block []byte
	http.HandleFunc("/", func(answer http.ResponseWriter, _ *http.Request) {
		if bytes.Count(block, []byte{byte(count)}) == len(block) {
			count++
		}
		block = nil
		debug.FreeOSMemory()
		block = make([]byte, 64<<20)
		for index := range block {
			block[index] += byte(count)
		}
		fmt.Fprint(answer, count, runtime.NumCPU())
	})
	panic(http.ListenAndServe("127.0.0.1:8080", nil))
}
