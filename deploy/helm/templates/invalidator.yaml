{{- if .Values.invalidator.enabled }}
{{- $name := printf "%s-invalidator" (include "cacheproxy.name" .) }}
{{- $invalidator := list . "invalidator" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "cacheproxy.labels" $invalidator | nindent 4 }}
data:
  invalidator.yaml: | {{- include "cacheproxy.invalidatorFile" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "cacheproxy.labels" $invalidator | nindent 4 }}
spec:
  replicas: {{ .Values.invalidator.replicas }}
  minReadySeconds: 10 # a pod whose checks fail has exited by then, which stops the rollout
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "cacheproxy.selector" $invalidator | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "cacheproxy.labels" $invalidator | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/config: {{ include "cacheproxy.invalidatorFile" . | sha256sum | quote }}
    spec:
      {{- include "cacheproxy.pod" . | nindent 6 }}
      {{- include "cacheproxy.spread" $invalidator | nindent 6 }}
      containers:
        - name: invalidator
          {{- include "cacheproxy.container" . | nindent 10 }}
          args: [invalidator, --config, /etc/cacheproxy/invalidator.yaml]
          ports:
            - {name: admin, containerPort: 9151}
          # No probe of /readyz: a standby is never ready, so a rollout would never end.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 5
          env: {{ toJson .Values.invalidator.env }}
          resources: {{ toJson .Values.invalidator.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/cacheproxy, readOnly: true}
      volumes:
        {{- include "cacheproxy.configVolume" (list $name .Values.invalidator.secrets) | nindent 8 }}
{{- end }}
