# A shared tier of proxies behind a Service. Set the image, the etcd endpoints
# and the pools. Needs Kubernetes 1.30 or later.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cacheproxy
data:
  cacheproxy.yaml: |
    admin: 0.0.0.0:9150 # shows key names only to an admin_login, such as:
    # admin_login: {password_file: secrets/admin}
    threads: 2 # with no CPU limit, the default is every CPU of the node
    etcd:
      endpoints: [etcd:2379]
    listeners:
      - {protocol: redis, address: 0.0.0.0:6380, pool: main}
      - {protocol: memcached, address: 0.0.0.0:11212, pool: pages}
    limits:
      process_buffer: 256MiB
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cacheproxy
  labels: {app.kubernetes.io/name: cacheproxy}
spec:
  replicas: 3
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: cacheproxy}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cacheproxy}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9150"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30 # the preStop sleep, drain_timeout and leaving etcd
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: cacheproxy}
      containers:
        - name: cacheproxy
          image: cacheproxy:dev
          ports:
            - {name: redis, containerPort: 6380}
            - {name: memcached, containerPort: 11212}
            - {name: admin, containerPort: 9150}
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          # Never /readyz: a proxy restarted while etcd is down has no routing table.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          lifecycle:
            # Connections keep arriving until every node has dropped this endpoint.
            preStop:
              sleep: {seconds: 10}
          env:
            - {name: GOMEMLIMIT, value: 800MiB}
          # No CPU limit: a throttled event loop stalls all of its clients.
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/cacheproxy, readOnly: true}
            - {name: tmp, mountPath: /tmp} # a memcached reshard lists keys there
      volumes:
        - name: config
          projected: # beside the process file, where the routing document may name them
            sources:
              - configMap: {name: cacheproxy}
              - secret:
                  name: cacheproxy
                  optional: true
                  items: [{key: admin, path: secrets/admin}, {key: redis, path: secrets/redis}]
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: cacheproxy
spec:
  selector: {app.kubernetes.io/name: cacheproxy}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
    - {name: memcached, port: 11211, targetPort: memcached}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cacheproxy
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: cacheproxy}
