# A proxy in each pod of an application, on the pod's loopback. Set the images,
# the etcd endpoints and the pool. Needs Kubernetes 1.29 or later.
apiVersion: v1
kind: ConfigMap
metadata:
  name: cacheproxy-sidecar
data:
  cacheproxy.yaml: |
    admin: 0.0.0.0:9150 # the kubelet and Prometheus come from outside the pod
    threads: 1
    etcd:
      endpoints: [etcd:2379]
    listeners:
      - {protocol: redis, address: 127.0.0.1:6380, pool: main}
    limits:
      max_clients: 2000
      max_value_size: 8MiB
      max_request_size: 16MiB
      client_buffer: 16MiB
      process_buffer: 64MiB
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: app
  labels: {app.kubernetes.io/name: app}
spec:
  replicas: 3
  selector:
    matchLabels: {app.kubernetes.io/name: app}
  template:
    metadata:
      labels: {app.kubernetes.io/name: app}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9150"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # the application's shutdown, and then the proxy's
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      # An init container that always restarts is ready before the application
      # starts, and is stopped only after it has ended.
      initContainers:
        - name: cacheproxy
          image: cacheproxy:dev
          restartPolicy: Always
          ports:
            - {name: admin, containerPort: 9150}
          startupProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 1
            failureThreshold: 300
          # Never /readyz: a proxy restarted while etcd is down has no routing table.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            timeoutSeconds: 2
          env:
            - {name: GOMEMLIMIT, value: 200MiB}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cacheproxy, mountPath: /etc/cacheproxy, readOnly: true}
            - {name: cacheproxy-tmp, mountPath: /tmp} # a memcached reshard lists keys there
      containers:
        # Stands for your application: it counts, through the proxy.
        - name: app
          image: redis:7
          command: [redis-cli, -p, "6380", -r, "-1", -i, "5", incr, visits]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: cacheproxy
          configMap: {name: cacheproxy-sidecar}
        - name: cacheproxy-tmp
          emptyDir: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: app
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: app}
