version: "2"
run:
  build-tags: [e2e, e2enode, slow, chaosbugs, limits]
  timeout: 30m
  # e2e/kops asks for a newer Go than the linter is built with.
  go: "1.26"
linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gochecknoglobals
    - gochecknoinits
    - gocritic
    - gosec
    - lll
    - misspell
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    gosec:
      # Paths and programs come from the operator or the test, not from a peer.
      excludes: [G204, G304, G702, G703]
    lll:
      line-length: 120
      tab-width: 4
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Seeded randomness and made-up credentials.
      - path: _test\.go$
        linters: [gosec]
        text: "G404|G101"
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/kmsgateway/kms-gateway]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
