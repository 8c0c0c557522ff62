# For `cacheproxy invalidator`. See docs/invalidator.md.
admin: 127.0.0.1:9151
source:
  postgres: {url_file: database-url} # or mysql
target: {protocol: redis, address: 127.0.0.1:6380}
tables:
  public.products: {keys: ["product:${id}"]}
