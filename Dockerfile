# The same layout as the image that `make dist` builds without Docker.
# In place of aws-encryption-provider, change the liveness probe from /healthz to /livez too.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETARCH
ARG VERSION=dev
# --build-arg TAGS=awsonly makes the AWS-only image.
ARG TAGS
RUN export CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH \
 && ldflags="-s -w -X github.com/kmsgateway/kms-gateway/internal/buildinfo.version=$VERSION" \
 && go build -trimpath -o /out/ -ldflags "$ldflags" -tags "grpcnotrace $TAGS" ./cmd/kms-gateway \
 && go build -trimpath -o /out/ -ldflags "$ldflags" -tags grpcnotrace ./cmd/kms-gatewayctl \
 && ln -s kms-gateway /out/aws-encryption-provider \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs/ca-certificates.crt
RUN mkdir -p /out/usr/share/doc/kms-gateway \
 && go run ./hack/notices -arch=$TARGETARCH ./cmd/kms-gateway ./cmd/kms-gatewayctl \
      > /out/usr/share/doc/kms-gateway/THIRD_PARTY_NOTICES.txt

FROM scratch
COPY --from=build /out/ /
ENV PATH=/
ENTRYPOINT ["/kms-gateway"]
