# A memcached pool that outlives a zone. See docs/replication.md.
# Give each proxy its own zone in its process file, as in "zone: a".
pools:
  pages:
    protocol: memcached
    replication: {factor: 2}
    servers:
      - {name: a1, address: 127.0.0.1:7101, zone: a}
      - {name: a2, address: 127.0.0.1:7102, zone: a}
      - {name: b1, address: 127.0.0.1:7103, zone: b}
      - {name: b2, address: 127.0.0.1:7104, zone: b}
