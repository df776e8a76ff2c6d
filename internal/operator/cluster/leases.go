package cluster

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	coordination "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/client-go/rest"
)

// Reports and the record are annotations of Leases.
const (
	// DefaultNamespace holds them.
	DefaultNamespace = "kms-gateway"
	// RecordName and LeaderName are the rewrapper's two Leases.
	RecordName = "rewrap-record"
	LeaderName = "rewrap-leader"

	kindLabel      = "kms-gateway.internal/kind"
	textAnnotation = "kms-gateway.internal/content"
	fieldManager   = "kms-gatewayctl"
	hostLabel      = "kubernetes.io/hostname"
	serverSelector = "apiserver.kubernetes.io/identity=kube-apiserver"

	pageSize = 64
	// maxText has room for two of the largest headers.
	maxText   = 128 << 10
	callLimit = 10 * time.Second
)

// Client reads and writes the objects of one namespace.
type Client struct {
	Namespace string
	Leases    coordination.LeasesGetter
	api       rest.Interface
}

// NewClient calls no server.
func NewClient(config *rest.Config, namespace string) (*Client, error) {
	if len(validation.IsDNS1123Label(namespace)) > 0 {
		return nil, fmt.Errorf("--namespace %q is not a namespace's name", namespace)
	}
	config = rest.CopyConfig(config)
	config.Timeout = callLimit
	leases, err := coordination.NewForConfig(config)
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	return &Client{namespace, leases, leases.RESTClient()}, nil
}

// ReportName returns the name of a node's Lease.
func ReportName(node string) string {
	name := "report-" + node
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		sum := sha256.Sum256([]byte(node))
		return fmt.Sprintf("report-%x", sum[:8])
	}
	return name
}

// Publish stores a report. It reads nothing.
func (c *Client) Publish(ctx context.Context, r Report) error {
	r.Version = Version
	return apply(ctx, c, ReportName(r.Node), "report", r)
}

// Save stores the rewrapper's record.
func (c *Client) Save(ctx context.Context, r Record) error {
	r.Version = Version
	return apply(ctx, c, RecordName, "record", r)
}

func apply[T Report | Record](ctx context.Context, c *Client, name, kind string, content T) error {
	text, err := json.Marshal(content)
	if err != nil {
		return err
	}
	body, err := json.Marshal(coordinationv1.Lease{
		TypeMeta: metav1.TypeMeta{APIVersion: coordinationv1.SchemeGroupVersion.String(), Kind: "Lease"},
		ObjectMeta: metav1.ObjectMeta{
			Name: name, Labels: map[string]string{kindLabel: kind},
			Annotations: map[string]string{textAnnotation: string(text)},
		},
	})
	if err != nil {
		return err
	}
	options := metav1.PatchOptions{FieldManager: fieldManager, Force: new(true)}
	_, err = c.Leases.Leases(c.Namespace).Patch(ctx, name, types.ApplyPatchType, body, options)
	return err
}

// Objects is the content of the namespace.
type Objects struct {
	Reports []Report
	// Record is zero if no rewrapper has run.
	Record Record
	// Unusable maps a Lease's name to why it was passed over.
	Unusable map[string]string
}

// List reads the reports and the record.
func (c *Client) List(ctx context.Context) (Objects, error) {
	var leases []coordinationv1.Lease
	options := metav1.ListOptions{LabelSelector: kindLabel, Limit: pageSize}
	for {
		page, err := c.Leases.Leases(c.Namespace).List(ctx, options)
		if err != nil {
			return Objects{}, fmt.Errorf("read the reports: %w", err)
		}
		leases, options.Continue = append(leases, page.Items...), page.Continue
		if page.Continue == "" {
			return parseObjects(leases), nil
		}
	}
}

// Delete removes a node's report.
func (c *Client) Delete(ctx context.Context, node string) error {
	err := c.Leases.Leases(c.Namespace).Delete(ctx, ReportName(node), metav1.DeleteOptions{})
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}

func parseObjects(leases []coordinationv1.Lease) Objects {
	o := Objects{Unusable: map[string]string{}}
	for _, lease := range leases {
		var err error
		if lease.Name == RecordName {
			o.Record, err = parse[Record](lease)
		} else {
			err = o.addReport(lease)
		}
		if err != nil {
			o.Unusable[lease.Name] = err.Error()
		}
	}
	return o
}

func (o *Objects) addReport(lease coordinationv1.Lease) error {
	r, err := parse[Report](lease)
	if err != nil {
		return err
	}
	if ReportName(r.Node) != lease.Name {
		return errors.New("it speaks for another node")
	}
	o.Reports = append(o.Reports, r)
	return nil
}

func parse[T Report | Record](lease coordinationv1.Lease) (T, error) {
	var none, content T
	var versioned struct{ Version int }
	text := []byte(lease.Annotations[textAnnotation])
	switch {
	case len(text) > maxText:
		return none, fmt.Errorf("it has over %d KiB", maxText>>10)
	case json.Unmarshal(text, &versioned) != nil, versioned.Version != Version, json.Unmarshal(text, &content) != nil:
		return none, errors.New("it is damaged, or of a later release")
	}
	return content, nil
}

// APIServers lists those that hold an identity Lease.
func (c *Client) APIServers(ctx context.Context) (servers []APIServer, err error) {
	list, err := c.Leases.Leases(metav1.NamespaceSystem).List(ctx, metav1.ListOptions{LabelSelector: serverSelector})
	if err != nil {
		return nil, fmt.Errorf("read the API servers' Leases: %w", err)
	}
	for _, lease := range list.Items {
		renewed := cmp.Or(lease.Spec.RenewTime, new(metav1.NowMicro())).Time
		seconds := lease.Spec.LeaseDurationSeconds
		if seconds == nil || time.Since(renewed) <= time.Duration(*seconds)*time.Second {
			servers = append(servers, APIServer{lease.Name, cmp.Or(lease.Labels[hostLabel], lease.Name), renewed})
		}
	}
	return servers, nil
}

// endpoints counts the API servers that have announced their addresses.
func (c *Client) endpoints(ctx context.Context) (int, error) {
	body, err := c.api.Get().AbsPath("/api/v1/namespaces/default/endpoints/kubernetes").
		SetHeader("Accept", "application/json").DoRaw(ctx)
	if apierrors.IsNotFound(err) {
		return 0, nil
	}
	var endpoints struct {
		Subsets []struct{ Addresses []struct{} }
	}
	if err := cmp.Or(err, json.Unmarshal(body, &endpoints)); err != nil {
		return 0, fmt.Errorf(`read the Endpoints of the Service kubernetes, as "manifests agent" allows: %w`, err)
	}
	count := 0
	for _, subset := range endpoints.Subsets {
		count += len(subset.Addresses)
	}
	return count, nil
}

// Look reads everything and judges it.
func (c *Client) Look(ctx context.Context, demand Demand) State {
	var census Census
	objects, err := c.List(ctx)
	if err == nil {
		census.Servers, err = c.APIServers(ctx)
	}
	if err == nil {
		census.Endpoints, err = c.endpoints(ctx)
	}
	if err != nil {
		return State{Problems: []Problem{{Cause: err.Error(), Unknown: true}}}
	}
	return Judge(time.Now(), objects, census, demand)
}
