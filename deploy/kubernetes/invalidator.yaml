# An invalidator and its standby. Set the image and the tables, and create the Secret:
#   kubectl create secret generic cacheproxy-invalidator --from-file=database-url
apiVersion: v1
kind: ConfigMap
metadata:
  name: cacheproxy-invalidator
data:
  invalidator.yaml: |
    admin: 0.0.0.0:9151
    source:
      postgres: {url_file: database-url}
    target: {protocol: redis, address: "cacheproxy:6379"}
    tables:
      public.products: {keys: ["product:${id}"]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cacheproxy-invalidator
  labels: {app.kubernetes.io/name: cacheproxy-invalidator}
spec:
  replicas: 2
  minReadySeconds: 10 # a pod whose checks fail has exited by then, which stops the rollout
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: cacheproxy-invalidator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cacheproxy-invalidator}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9151"
    spec:
      automountServiceAccountToken: false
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
            matchLabels: {app.kubernetes.io/name: cacheproxy-invalidator}
      containers:
        - name: invalidator
          image: cacheproxy:dev
          args: [invalidator, --config, /etc/cacheproxy/invalidator.yaml]
          ports:
            - {name: admin, containerPort: 9151}
          # No probe of /readyz: a standby is never ready, so a rollout would never end.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/cacheproxy, readOnly: true}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: cacheproxy-invalidator}
              - secret: {name: cacheproxy-invalidator}
