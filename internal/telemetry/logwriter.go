package telemetry

import (
	"bytes"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/kmsgateway/kms-gateway/internal/pause"
)

// maxBacklog bounds the bytes that wait for a slow reader of the log.
const maxBacklog = 1 << 20

// LogWriter writes in the background, so that a slow or stuck log never holds
// up a call. Lines beyond its backlog are dropped, and the log says how many.
type LogWriter struct {
	out  io.Writer
	wake pause.Signal
	done chan struct{}

	mu      sync.Mutex
	backlog bytes.Buffer
	dropped int
	closing bool
}

// NewLogWriter starts writing to out.
func NewLogWriter(out io.Writer) *LogWriter {
	w := &LogWriter{out: out, wake: pause.NewSignal(), done: make(chan struct{})}
	go w.run()
	return w
}

// Write queues one whole line. It neither blocks nor fails.
func (w *LogWriter) Write(line []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case w.closing:
	case w.backlog.Len()+len(line) > maxBacklog:
		w.dropped++
	default:
		w.backlog.Write(line)
		w.wake.Raise()
	}
	return len(line), nil
}

// Close writes last after all that is queued, however long the backlog, and
// gives the reader one second to take it.
func (w *LogWriter) Close(last []byte) {
	w.mu.Lock()
	w.noteDropped()
	w.backlog.Write(last)
	w.closing = true
	w.wake.Raise()
	w.mu.Unlock()
	select {
	case <-w.done:
	case <-time.After(time.Second):
	}
}

// noteDropped needs w.mu.
func (w *LogWriter) noteDropped() {
	if w.dropped > 0 {
		fmt.Fprintf(&w.backlog,
			`{"time":%q,"level":"WARN","msg":"log lines were dropped because the log is slow","dropped":%d}`+"\n",
			time.Now().Format(time.RFC3339Nano), w.dropped)
		w.dropped = 0
	}
}

func (w *LogWriter) run() {
	defer close(w.done)
	var batch bytes.Buffer
	for closing := false; !closing; {
		<-w.wake
		w.mu.Lock()
		w.noteDropped()
		batch, w.backlog, closing = w.backlog, batch, w.closing
		w.mu.Unlock()
		_, _ = batch.WriteTo(w.out) // There is nowhere to report a broken log.
		batch.Reset()
	}
}
