module github.com/cacheproxy/cacheproxy

go 1.26.8
