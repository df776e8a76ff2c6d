//go:build e2enode

package node_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"

	"github.com/kmsgateway/kms-gateway/internal/testing/fakeaws"
	"github.com/kmsgateway/kms-gateway/internal/testing/testbed"
)

const tenantRole = "tenant-a"

// hostSidecar patches the gateway into the pod of a second API server, which must not run as root.
func (c *lifetime) hostSidecar() {
	c.t.Log("Run the sidecar with web identity")
	r := c.rig
	r.Sh("kms-gatewayctl manifests sidecar --namespace tenant-a --out sidecar --encryption-config none" +
		" --key " + r.Key.ARN + " --image " + gatewayImage() + " --role-arn " + fakeaws.RoleARN(tenantRole) +
		" --oidc-provider arn:aws:iam::" + fakeaws.Account + ":oidc-provider/issuer.example")
	hosted, err := os.ReadFile("testdata/hosted.yaml")
	testbed.Must(c.t, err)
	// That image holds etcd too.
	server := c.Sh(`kubectl -n kube-system get pod kube-apiserver-node1 -o jsonpath='{.spec.containers[0].image}'`)
	r.Write("hosted.yaml", strings.ReplaceAll(string(hosted), "@IMAGE@", server))
	r.Write("sts-patch.yaml", fmt.Sprintf(`spec: {replicas: 1, template: {spec: {initContainers: [
  {name: kms-gateway, env: [{name: AWS_ENDPOINT_URL_STS, value: %q}]}]}}}`, c.startReviewingSTS()))
	c.Sh(`kubectl create namespace tenant-a
		kubectl -n tenant-a create secret generic files --from-literal=tokens=tenant,admin,admin \
			--from-file=/etc/kubernetes/pki/sa.key --from-file=encryption.yaml=sidecar/encryption-config-2-write.yaml
		kubectl apply -f hosted.yaml -f sidecar/serviceaccount.yaml -f sidecar/configmap.yaml
		kubectl -n tenant-a patch deployment kube-apiserver --patch-file sidecar/sidecar-patch.yaml
		kubectl -n tenant-a patch deployment kube-apiserver --patch-file sts-patch.yaml`)

	pod := c.Await(`kubectl -n tenant-a get pods -o json |
		jq -er '.items[].status | select(.phase == "Running") | .podIP'`)
	tenant := "kubectl --kubeconfig /dev/null --insecure-skip-tls-verify --token tenant --request-timeout 20s" +
		" --server https://" + pod + ":6443 "
	c.Await(tenant + "get --raw /readyz")
	c.Await(tenant + "create secret generic hosted --from-literal=value=" + secretValue("hosted"))
	read := c.Await(tenant + "get secret hosted -o jsonpath='{.data.value}' | base64 -d")
	testbed.Must(c.t, testbed.Mentions(read, secretValue("hosted")))
	stored := c.Sh("etcdctl --endpoints http://" + pod + ":2379 get --print-value-only" +
		" /registry/secrets/default/hosted")
	if !strings.HasPrefix(stored, "k8s:enc:kms:v2:") || strings.Contains(stored, secretValue("hosted")) {
		c.t.Fatalf("the hosted etcd holds the Secret as %.60q", stored)
	}
	c.Await(`crictl exec "$(crictl ps --quiet --name kms-gateway --label io.kubernetes.pod.namespace=tenant-a)" \
		/kms-gatewayctl status | grep ` + tenantRole)
	c.Sh("kubectl -n tenant-a delete deployment kube-apiserver")
}

// startReviewingSTS returns the URL of an STS that trusts the cluster as an OIDC provider. It has the cluster review
// each token, and passes a good one on as a token that fakeaws knows.
func (c *lifetime) startReviewingSTS() string {
	aws := c.rig.AWS
	sts := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if c.isTenantToken(request.PostFormValue("WebIdentityToken")) {
			request.PostForm.Set("WebIdentityToken", aws.IssueToken(tenantRole))
		}
		body := strings.NewReader(request.PostForm.Encode())
		onward, err := http.NewRequestWithContext(request.Context(), http.MethodPost, aws.URL(fakeaws.STS), body)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		onward.Header = request.Header
		reply, err := http.DefaultClient.Do(onward) //nolint:gosec // The URL is that of the stand-in.
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
			return
		}
		defer reply.Body.Close()
		w.WriteHeader(reply.StatusCode)
		_, _ = io.Copy(w, reply.Body)
	}))
	c.t.Cleanup(sts.Close)
	return c.rig.Expose(sts.URL)
}

// isTenantToken applies the conditions of the generated trust policy.
func (c *lifetime) isTenantToken(token string) bool {
	if token == "" {
		return false
	}
	user, err := c.rig.Try(fmt.Sprintf(`kubectl create --raw /apis/authentication.k8s.io/v1/tokenreviews -f - <<'END' |
{"spec": {"token": %q, "audiences": ["sts.amazonaws.com"]}}
END
		jq -r .status.user.username`, token))
	return err == nil && user == "system:serviceaccount:tenant-a:kms-gateway"
}
