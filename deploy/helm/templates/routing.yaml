{{- define "cacheproxy.routingPod" -}}
{{- $name := include "cacheproxy.name" . -}}
metadata:
  labels: {{- merge (include "cacheproxy.labels" (list . "routing") | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
spec:
  {{- include "cacheproxy.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: apply
      {{- include "cacheproxy.container" . | nindent 6 }}
      args: [apply, /routing/routing.yaml, --config, /etc/cacheproxy/cacheproxy.yaml, --wait]
      env: {{ toJson .Values.env }}
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 512Mi}
      volumeMounts:
        - {name: config, mountPath: /etc/cacheproxy, readOnly: true}
        - {name: routing, mountPath: /routing, readOnly: true}
  volumes:
    {{- include "cacheproxy.configVolume" (list $name .Values.secrets) | nindent 4 }}
    - name: routing
      configMap: {name: {{ $name }}-routing}
{{- end -}}

{{- if .Values.routing }}
{{- $name := include "cacheproxy.name" . }}
{{- $document := ternary .Values.routing (printf "%s\n" (toYaml .Values.routing)) (kindIs "string" .Values.routing) }}
{{- $pod := include "cacheproxy.routingPod" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-routing
  labels: {{- include "cacheproxy.labels" (list . "routing") | nindent 4 }}
data:
  {{- dict "routing.yaml" $document | toYaml | nindent 2 }}
---
# Not a hook: under --wait, one would run only once the proxies were ready, and
# they are not until it has run. A Job cannot be edited, so a change renames it.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-routing-{{ print $document $pod (toYaml .Values.etcd) | sha256sum | trunc 10 }}
  labels: {{- include "cacheproxy.labels" (list . "routing") | nindent 4 }}
spec:
  backoffLimit: 8 # a pool cannot go until the last proxy that listens for it has
  template: {{- $pod | nindent 4 }}
{{- end }}
