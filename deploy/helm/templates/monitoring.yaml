{{- $name := include "cacheproxy.name" . }}
{{- $labels := include "cacheproxy.labels" (list . "monitoring") | fromYaml }}
{{- $ports := dict "proxy" 9150 }}
{{- if .Values.invalidator.enabled }}
{{- $_ := set $ports "invalidator" 9151 }}
{{- end }}
{{- range $component, $port := $ports }}
---
# Apart from the clients' Service, which may be exposed. Its name becomes the label
# job, by which the alerts tell fleets and invalidators apart.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-{{ $component }}-admin
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "cacheproxy.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: admin, port: {{ $port }}, targetPort: admin}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- merge (dict) .Values.serviceMonitor.labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cacheproxy.selector" (list . "monitoring") | nindent 6 }}
  endpoints:
    - port: admin
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        # Releases of one name in two namespaces are two fleets.
        - {action: replace, sourceLabels: [namespace, service], separator: /, targetLabel: job}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- merge (dict) .Values.alerts.labels $labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yml" | required "files/alerts.yml is missing" | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (dict) .Values.dashboard.labels $labels | toYaml | nindent 4 }}
data:
  cacheproxy.json: {{ .Files.Get "files/dashboard.json" | required "files/dashboard.json is missing" | toJson }}
{{- end }}
