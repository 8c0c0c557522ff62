FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
ENV GOTOOLCHAIN=auto
COPY go.mod go.sum ./
RUN go mod download
COPY cmd cmd
COPY internal internal
ARG TARGETOS TARGETARCH
ARG VERSION=dev
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /cacheproxy ./cmd/cacheproxy
# A memcached reshard lists keys in /tmp.
RUN mkdir -p -m 1777 /rootfs/tmp

# Mount a directory holding cacheproxy.yaml at /etc/cacheproxy. Its addresses
# must be 0.0.0.0:PORT to be reachable from outside the container.
FROM scratch
COPY --from=build /rootfs/ /
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /cacheproxy /usr/local/bin/cacheproxy
COPY LICENSE /
USER 65532:65532
EXPOSE 6380 11212 9150
ENTRYPOINT ["/usr/local/bin/cacheproxy"]
CMD ["serve", "--config", "/etc/cacheproxy/cacheproxy.yaml"]
