package standin

import (
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
)

// Server is a server on a free loopback port.
type Server struct {
	*httptest.Server
	// Accepted counts its connections, and Closed those of them that have ended.
	Accepted, Closed atomic.Int64
}

// Serve starts a Server. It serves HTTPS if it is given a certificate.
func Serve(handler http.Handler, certificate ...tls.Certificate) *Server {
	s := &Server{Server: httptest.NewUnstartedServer(handler)}
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			s.Accepted.Add(1)
		case http.StateClosed, http.StateHijacked:
			s.Closed.Add(1)
		}
	}
	if len(certificate) == 0 {
		s.Start()
		return s
	}
	s.TLS = &tls.Config{Certificates: certificate, MinVersion: tls.VersionTLS12}
	s.StartTLS()
	return s
}

// Close drops every connection, where httptest would wait for the requests that hang.
func (s *Server) Close() { _ = s.Config.Close() }

// Write answers a request, whose client may have left.
func Write(w http.ResponseWriter, status int, contentType, body string) {
	w.Header().Set("Content-Type", contentType)
	w.WriteHeader(status)
	_, _ = io.WriteString(w, body)
}

// Hang leaves a request unanswered until its connection ends. It does not return.
func Hang(r *http.Request) {
	// The server sees a client leave only once the body is read.
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
	panic(http.ErrAbortHandler)
}

// Reset answers with a TCP reset.
func Reset(w http.ResponseWriter) {
	conn, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	if secured, ok := conn.(*tls.Conn); ok {
		conn = secured.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}
