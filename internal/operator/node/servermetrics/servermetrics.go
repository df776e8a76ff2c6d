// Package servermetrics reads what kube-apiserver's /metrics show of its encryption.
package servermetrics

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
)

const (
	// statusMetric has the time at which each provider last reported each key_id.
	statusMetric = "apiserver_envelope_encryption_key_id_hash_status_last_timestamp_seconds"
	// transformMetric counts reads and writes by provider.
	transformMetric = "apiserver_storage_transformation_operations_total"
	reloadedMetric  = "apiserver_encryption_config_controller_automatic_reload_last_timestamp_seconds"
	configMetric    = "apiserver_encryption_config_controller_last_config_info"
	startMetric     = "process_start_time_seconds"
	// startHeader is in whole seconds, rounded down.
	startHeader = "Process-Start-Time-Unix"
	maxLine     = 1 << 20
)

// View is one reading of one API server.
type View struct {
	// KeyIDHashes maps each KMS v2 provider to the [Hash] of its newest key_id.
	KeyIDHashes map[string]string
	// ServerHash is the [Hash] of its identity Lease's name. Only KMS v2 shows it.
	ServerHash string
	// Started changes when it restarts, and its counts start again.
	Started float64
	// StartedBy is at most a second after its start, as the clock read then. It is zero on an old server.
	// Started counts from the boot, and so moves whenever the clock is set.
	StartedBy time.Time
	// Reloaded is when it last took a changed EncryptionConfiguration, and is zero if it never has.
	Reloaded time.Time
	// ConfigHash is the [Hash] of the EncryptionConfiguration in force. Servers before 1.34 show none.
	ConfigHash string
	Writes     Writes
}

// HasKeyID reports whether that is the newest key_id of some provider.
func (v View) HasKeyID(keyID string) bool {
	return slices.Contains(slices.Collect(maps.Values(v.KeyIDHashes)), Hash(keyID))
}

// Hash is how the API server shows a key_id, or its own name, in a label.
func Hash(text string) string { return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(text))) }

// Read fetches /metrics. It keeps only the few lines that it needs.
func Read(ctx context.Context, api *rest.RESTClient) (View, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, api.Get().AbsPath("/metrics").URL().String(), nil)
	if err != nil {
		return View{}, err
	}
	request.Header.Set("Accept", "text/plain")
	reply, err := api.Client.Do(request) // A rest.Request does not show the reply's headers.
	if err != nil {
		return View{}, err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		refusal := apierrors.NewGenericServerResponse(reply.StatusCode, "GET", schema.GroupResource{}, "", "", 0, false)
		refusal.ErrStatus.Message = "/metrics answers " + reply.Status
		_ = json.NewDecoder(io.LimitReader(reply.Body, maxLine)).Decode(&refusal.ErrStatus) // A proxy may send no JSON.
		return View{}, refusal
	}
	view, err := Parse(reply.Body)
	if seconds, invalid := strconv.ParseInt(reply.Header.Get(startHeader), 10, 64); invalid == nil {
		view.StartedBy = time.Unix(seconds+1, 0)
	}
	return view, err
}

// Parse is Read for a text in Prometheus's format.
func Parse(text io.Reader) (View, error) {
	samples, err := wantedSamples(text)
	view := View{KeyIDHashes: map[string]string{}, Writes: Writes{}}
	newest := map[string]float64{}
	for _, sample := range samples {
		label := func(name model.LabelName) string { return string(sample.Metric[name]) }
		value := float64(sample.Value)
		switch label(model.MetricNameLabel) {
		case startMetric:
			view.Started = value
		case transformMetric:
			if label("transformation_type") == "to_storage" && cmp.Or(label("status"), "OK") == "OK" {
				view.Writes[Writer{Resource: label("resource"), Prefix: label("transformer_prefix")}] += int64(value)
			}
		case reloadedMetric:
			if label("status") == "success" {
				view.Reloaded = time.UnixMilli(int64(value * 1000))
			}
		case configMetric:
			view.ConfigHash = label("hash")
		case statusMetric:
			view.ServerHash = label("apiserver_id_hash")
			if provider := label("provider_name"); value > newest[provider] {
				newest[provider], view.KeyIDHashes[provider] = value, label("key_id_hash")
			}
		}
	}
	return view, err
}

func wantedSamples(text io.Reader) (model.Vector, error) {
	var wanted bytes.Buffer
	lines := bufio.NewScanner(text)
	lines.Buffer(nil, maxLine)
	for lines.Scan() {
		line := lines.Bytes()
		switch string(line[:max(0, bytes.IndexAny(line, "{ "))]) {
		case statusMetric, transformMetric, reloadedMetric, configMetric, startMetric:
			wanted.Write(line)
			wanted.WriteByte('\n')
		}
	}
	if err := lines.Err(); err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(&wanted)
	samples, unknownType := expfmt.ExtractSamples(&expfmt.DecodeOptions{}, slices.Collect(maps.Values(families))...)
	return samples, cmp.Or(err, unknownType)
}

// Writer is the first provider of a resource.
type Writer struct {
	// Resource is empty on a server that does not count by resource.
	Resource string
	// Prefix starts each value that it stores. That of identity is empty.
	Prefix string
}

// Writes counts the objects that each Writer has stored. A resource that the
// EncryptionConfiguration does not cover is not counted at all.
type Writes map[Writer]int64

// Since returns the writes after an earlier reading of the same process.
func (w Writes) Since(earlier Writes) Writes {
	added := Writes{}
	for writer, count := range w {
		if count > earlier[writer] {
			added[writer] = count - earlier[writer]
		}
	}
	return added
}
