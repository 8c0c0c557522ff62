{{- $name := include "cacheproxy.name" . }}
{{- $proxy := list . "proxy" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "cacheproxy.labels" $proxy | nindent 4 }}
data:
  cacheproxy.yaml: | {{- include "cacheproxy.processFile" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "cacheproxy.labels" $proxy | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "cacheproxy.selector" $proxy | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "cacheproxy.labels" $proxy | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge (dict "checksum/config" (include "cacheproxy.processFile" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "cacheproxy.pod" . | nindent 6 }}
      {{- include "cacheproxy.spread" $proxy | nindent 6 }}
      affinity: {{ toJson .Values.affinity }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      containers:
        - name: cacheproxy
          {{- include "cacheproxy.container" . | nindent 10 }}
          ports:
            - {name: admin, containerPort: 9150}
            {{- range .Values.listeners }}
            - {name: {{ quote .name }}, containerPort: {{ .port }}}
            {{- end }}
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
          env: {{ toJson .Values.env }}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/cacheproxy, readOnly: true}
            - {name: tmp, mountPath: /tmp} # a memcached reshard lists keys there
      volumes:
        {{- include "cacheproxy.configVolume" (list $name .Values.secrets) | nindent 8 }}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "cacheproxy.labels" $proxy | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "cacheproxy.selector" $proxy | nindent 4 }}
  ports:
    {{- range .Values.listeners }}
    - {name: {{ quote .name }}, port: {{ .servicePort | default .port }}, targetPort: {{ quote .name }}}
    {{- end }}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "cacheproxy.labels" $proxy | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "cacheproxy.selector" $proxy | nindent 6 }}
{{- end }}
