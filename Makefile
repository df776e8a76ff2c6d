GOLANGCI_LINT := 2.12.2
BUF           := 1.66.0
GOVULNCHECK   := v1.10.0
# Upgrade tests start from this commit.
LAST_RELEASE  := 41f5b21eb4fa419537179ab2c2fc5928fa1d31f7
FIRST_RELEASE := 780ee2a2461e1c52224f1b6b3d0d32ed20d1197c
E2E_PACKAGES  := kubernetes-server=1.34.3 etcd=3.4.16 vault=2.0.1 moto=5.1.22 flask=3.1.3 flask-cors=6.0.2
HELM_VERSION  := 4.2.0
# A release links its Go's standard library, so raise this when vulncheck names that. kOps needs 1.27 too.
RELEASE_GO    := go1.27.3
IN_KOPS       := cd e2e/kops && export GOTOOLCHAIN=$(RELEASE_GO) CGO_ENABLED=0

# Each set of build flags compiles every dependency anew, so there are only two: this, and the race detector's.
STATIC        := CGO_ENABLED=0 GOFLAGS="$$(go env GOFLAGS) -trimpath"
RACE          := GOFLAGS="$$(go env GOFLAGS) -race"

# The linter caches absolute paths, so a cache that another checkout has filled gives false findings.
export GOLANGCI_LINT_CACHE := $(CURDIR)/.tools/lint-cache

# Extra arguments for go test, as in: make e2e TESTFLAGS='-v -run Swap'
TESTFLAGS ?=

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: dist help build run test e2e demo lint generate proto-baseline golangci-lint buf

dist release-check reproducible vulncheck: export GOTOOLCHAIN = $(RELEASE_GO)

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  %-15s %s\n", $$1, $$2}' Makefile

# gRPC's debug pages use templates, and for those the linker must keep every method of every SDK.
# grpcnotrace leaves them out, and with them nearly a quarter of the gateway's code. The tool runs no template either.
build: ## Build the programs into bin/; TAGS=awsonly leaves Vault, Google and Azure out of the gateway
	CGO_ENABLED=0 go build -trimpath -tags 'grpcnotrace $(TAGS)' -o bin/ ./cmd/kms-gateway
	CGO_ENABLED=0 go build -trimpath -tags grpcnotrace -o bin/ ./cmd/kms-gatewayctl ./cmd/kms-loadtest

run: ## Try the gateway on a local key, with no cloud
	@go run ./hack/tryout

.PHONY: check
check: golangci-lint ## Quickly check the packages that you changed; BASE may name the commit to compare with
	@BASE='$(BASE)' hack/check.sh .tools/bin/golangci-lint $(TESTFLAGS)

# These live through days to years of simulated time, or hold thousands of KEKs. The race detector is too slow for them.
LONG_LIVES := TestSimulation/months|TestSimulation/year|TestCallsADay|TestADisownedKEKIsRescued|TestPeersHeadersEvict
LONG_LIVES := $(LONG_LIVES)|ServesOutItsLease|TestTheCacheIsBounded|TestAgeAndRotation|TestTenThousandKEKs

test: ## Run the tests that need only Go and bash
	@hack/go-test.sh -timeout 20m -skip '$(LONG_LIVES)' $(TESTFLAGS) ./...
	@$(STATIC) go test -vet=off -run '$(LONG_LIVES)' $(TESTFLAGS) ./gateway/internal/keyring

e2e: build ## Test under a real kube-apiserver; PEER may name an aws-encryption-provider binary
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@hack/install-prometheus.sh .tools/e2e/bin
	@hack/install-systemd-analyze.sh .tools/e2e/bin
	@hack/install-softhsm.sh .tools/e2e/bin
	@hack/install-pkcs11-tools.sh .tools/e2e/bin
	@hack/install-conda-program.sh kubernetes-helm $(HELM_VERSION) helm .tools/e2e/bin/helm
	@hack/install-conda-program.sh kubernetes-server 1.17.2 kube-apiserver .tools/e2e/bin/kube-apiserver-oldest
	@hack/install-conda-program.sh kubernetes-server 1.29.4 kube-apiserver .tools/e2e/bin/kube-apiserver-1.29
	@hack/install-conda-program.sh kubernetes-server 1.30.3 kubeadm .tools/e2e/bin/kubeadm-v1beta3
	@hack/build-release.sh .tools/node/release $(LAST_RELEASE)
	@$(STATIC) go -C hack/dist test .
	@$(STATIC) go -C hack/etcdutl build -o "$$PWD/.tools/e2e/bin/etcdutl" go.etcd.io/etcd/etcdutl/v3
	@E2E_BIN="$$PWD/.tools/e2e/bin" PEER="$(abspath $(PEER))" hack/go-test.sh -tags e2e -count=1 -timeout 45m $(TESTFLAGS) ./e2e/... ./backends/vault/... ./backends/pkcs11/...
	@$(if $(TESTFLAGS),,E2E_BIN="$$PWD/.tools/e2e/bin" E2E_APISERVER=kube-apiserver-1.29 hack/go-test.sh -tags e2e -count=1 -timeout 15m -run '^TestGate' ./e2e)

.PHONY: e2e-kops release-check
e2e-kops: build ## Check the kOps manifests against kOps' own types
	$(IN_KOPS) && go vet . && go mod tidy -diff
	$(IN_KOPS) && CTL="$(CURDIR)/bin/kms-gatewayctl" go test -count=1 $(TESTFLAGS) .

release-check: vulncheck reproducible limits e2e-kops ## Run what is too slow for CI, on the release's Go; needs root
	$(STATIC) go test -vet=off -timeout 20m ./...
	$(MAKE) e2e-node STORIES=. SLOW=1
	$(MAKE) chaos chaos-bugs e2e-slow
	$(STATIC) go test -count=1 -timeout 0 ./internal/operator/cluster/model -seeds=2000

.PHONY: e2e-slow
e2e-slow: ## Turn a cluster's keys three times, time a revocation, run beside the first release, and try each form of this one
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@hack/install-softhsm.sh .tools/e2e/bin
	@hack/build-release.sh .tools/first-release $(FIRST_RELEASE)
	@E2E_BIN="$$PWD/.tools/e2e/bin" $(STATIC) go test -tags e2e,slow -count=1 -v -timeout 90m -run '^TestSlow' $(TESTFLAGS) ./e2e

.PHONY: reproducible vulncheck
reproducible: ## Build the last commit's release twice, and compare the checksums; takes DISTFLAGS
	$(STATIC) hack/check-reproducible.sh $(DISTFLAGS)

vulncheck: build ## Look for known vulnerabilities in the programs; VULNDB may be the URL of a database
	@$(STATIC) hack/install-go-tool.sh .tools/bin golang.org/x/vuln/cmd/govulncheck@$(GOVULNCHECK)
	hack/check-vulnerabilities.sh .tools/bin/govulncheck bin/kms-gateway bin/kms-gatewayctl

.PHONY: e2e-node
e2e-node: STORIES ?= NewKubeadmCluster|Lifetime
e2e-node: NODE_DIST ?= $(CURDIR)/.tools/node/dist
e2e-node: ## Follow the docs on nodes with a real kubelet; needs root; takes STORIES (a pattern), SLOW=1 and PEER
	@[ "$$(id -u)" = 0 ] || { echo "make e2e-node needs root, to make namespaces, mounts and cgroups." >&2; exit 1; }
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@hack/install-node-tools.sh .tools/node .tools/e2e/bin
	@$(STATIC) go -C hack/etcdutl build -o "$$PWD/.tools/e2e/bin/etcdutl" go.etcd.io/etcd/etcdutl/v3
	@hack/build-release.sh .tools/node/release $(LAST_RELEASE)
	@$(STATIC) go -C hack/dist run . -source "$$PWD" -out "$(NODE_DIST)" -version 0.0.0-node -arch "$$(go env GOARCH)" -pkcs11=false -awsonly=false -fips=false
	@NODE_TOOLS="$$PWD/.tools/node" NODE_IMAGE="$(NODE_DIST)/kms-gateway_0.0.0-node_image.oci.tar" \
		E2E_BIN="$$PWD/.tools/e2e/bin" PEER="$(abspath $(PEER))" \
		CGO_ENABLED=0 go test -trimpath -tags 'e2enode $(if $(SLOW),slow)' -count=1 -parallel 2 -timeout 60m -run '$(STORIES)' $(TESTFLAGS) ./e2e/node

demo: ## Store a Secret under a real kube-apiserver, take AWS away, restart everything, and read it again
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@cd e2e && E2E_BIN="$(CURDIR)/.tools/e2e/bin" $(STATIC) go test -tags e2e -run '^TestDemo$$'

.PHONY: chaos chaos-bugs
chaos: SEED ?= $(shell date +%s)
chaos: DURATION ?= 5m
chaos: BACKENDS ?= 2
chaos: ## Run the fault campaign and its checker; takes SEED, DURATION and BACKENDS=1
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@E2E_BIN="$$PWD/.tools/e2e/bin" $(STATIC) go test -tags e2e -count=1 -v -timeout 0 -run '^TestChaos$(if $(filter 1,$(BACKENDS)),WithOneBackend)$$' $(TESTFLAGS) ./e2e -chaos.seed='$(SEED)' -chaos.duration='$(DURATION)'

chaos-bugs: ## Plant a bug for each rule of the campaign, and see the checker find it
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@E2E_BIN="$$PWD/.tools/e2e/bin" $(STATIC) go test -tags e2e,chaosbugs -count=1 -v -timeout 30m -run '^TestPlantedBugs$$' $(TESTFLAGS) ./e2e

.PHONY: limits
limits: ## Try each limit, and floods, with the gateway under a memory cap, and the tool's memory
	$(STATIC) go test -tags limits -count=1 -v -run '^TestLimits' -p 1 -timeout 30m $(TESTFLAGS) ./cmd/kms-gateway ./cmd/kms-gatewayctl

.PHONY: bench bench-memory bench-apiserver
bench: build ## Measure beside the floor, the last release and PEER; BENCHFLAGS go to kms-loadtest bench
	@hack/build-release.sh .tools/node/release $(LAST_RELEASE)
	bin/kms-loadtest bench --gateway bin/kms-gateway --last-release .tools/node/release/kms-gateway --peer "$(abspath $(PEER))" $(BENCHFLAGS)

bench-memory: build ## Measure peak memory over 10 million calls and 100,000 headers
	bin/kms-loadtest bench memory-headers memory-calls --gateway bin/kms-gateway $(BENCHFLAGS)

bench-apiserver: ## Time a real kube-apiserver's start over KMS v1 Secrets, beside PEER, and under 3,000 KEKs
	@hack/install-e2e-tools.sh .tools/e2e $(E2E_PACKAGES)
	@E2E_BIN="$$PWD/.tools/e2e/bin" PEER="$(abspath $(PEER))" $(STATIC) go test -tags e2e -run '^$$' -bench APIServerReady -benchtime 1x -timeout 45m $(TESTFLAGS) ./e2e

dist: ## Build binaries, packages, an image archive, SBOMs and checksums into dist/; takes VERSION, SIGNING_KEY and DISTFLAGS
	$(STATIC) go -C hack/dist run . -source "$$PWD" -out "$$PWD/dist" -version '$(VERSION)' -signing-key "$${SIGNING_KEY-}" $(DISTFLAGS)

lint: golangci-lint buf ## Check the code, the protos, the generated code and go.mod
	$(RACE) go vet -tags e2e,e2enode,slow,chaosbugs,limits ./...
	$(RACE) .tools/bin/golangci-lint run --allow-serial-runners
	.tools/bin/buf lint
	.tools/bin/buf breaking --against proto/baseline.binpb
	$(STATIC) hack/check-generated.sh .tools/bin/buf
	go mod tidy -diff
	cd hack/dist && $(STATIC) ../../.tools/bin/golangci-lint run --allow-serial-runners && go mod tidy -diff
	$(IN_KOPS) && ../../.tools/bin/golangci-lint run --allow-serial-runners --fast-only

generate: buf ## Regenerate the Go code of proto/
	$(STATIC) .tools/bin/buf generate

proto-baseline: buf ## Make today's protos what later changes must stay compatible with
	.tools/bin/buf build --exclude-source-info -o proto/baseline.binpb

golangci-lint:
	@hack/install-conda-program.sh golangci-lint $(GOLANGCI_LINT) golangci-lint .tools/bin/golangci-lint

buf:
	@hack/install-conda-program.sh buf $(BUF) buf .tools/bin/buf
