// Package servermetrics reads what kube-apiserver's /metrics show of its encryption.
package servermetrics

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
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
	maxLine         = 1 << 20
)

// View is one reading of one API server.
type View struct {
	// KeyIDHashes maps each KMS v2 provider to the [Hash] of its newest key_id.
	KeyIDHashes map[string]string
	// ServerHash is the [Hash] of its identity Lease's name. Only KMS v2 shows it.
	ServerHash string
	// Started changes when it restarts, and its counts start again.
	Started float64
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
func Read(ctx context.Context, api rest.Interface) (View, error) {
	text, err := api.Get().AbsPath("/metrics").SetHeader("Accept", "text/plain").Stream(ctx)
	if err != nil {
		return View{}, err
	}
	defer text.Close()
	return Parse(text)
}

// Parse is Read for a text in Prometheus's format.
func Parse(text io.Reader) (View, error) {
	families, err := wantedFamilies(text)
	view := View{KeyIDHashes: map[string]string{}, Writes: Writes{}}
	for _, series := range families[startMetric].GetMetric() {
		view.Started = series.GetUntyped().GetValue()
	}
	for _, series := range families[transformMetric].GetMetric() {
		labels := labelsOf(series)
		writer := Writer{Resource: labels["resource"], Prefix: labels["transformer_prefix"]}
		if labels["transformation_type"] == "to_storage" && cmp.Or(labels["status"], "OK") == "OK" {
			view.Writes[writer] += int64(series.GetUntyped().GetValue())
		}
	}
	for _, series := range families[reloadedMetric].GetMetric() {
		if labelsOf(series)["status"] == "success" {
			view.Reloaded = time.UnixMilli(int64(series.GetUntyped().GetValue() * 1000))
		}
	}
	for _, series := range families[configMetric].GetMetric() {
		view.ConfigHash = labelsOf(series)["hash"]
	}
	newest := map[string]float64{}
	for _, series := range families[statusMetric].GetMetric() {
		labels := labelsOf(series)
		view.ServerHash = labels["apiserver_id_hash"]
		if provider, at := labels["provider_name"], series.GetUntyped().GetValue(); at > newest[provider] {
			newest[provider], view.KeyIDHashes[provider] = at, labels["key_id_hash"]
		}
	}
	return view, err
}

func wantedFamilies(text io.Reader) (map[string]*dto.MetricFamily, error) {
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
	return parser.TextToMetricFamilies(&wanted)
}

func labelsOf(series *dto.Metric) map[string]string {
	labels := map[string]string{}
	for _, label := range series.GetLabel() {
		labels[label.GetName()] = label.GetValue()
	}
	return labels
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
