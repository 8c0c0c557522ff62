version: "2"

run:
  build-tags: [clients, monitoring, upgrade]

linters:
  default: standard
  disable:
    - govet # make lint runs go vet itself
  enable:
    - bodyclose
    - copyloopvar
    - durationcheck
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    gocritic:
      disabled-checks:
        - appendAssign # appending to a scratch buffer is how the codecs avoid allocating
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - comments # a comment is for what a name cannot say
      - std-error-handling # Close, Flush and printing

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/cacheproxy/cacheproxy

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
