{{/* Short enough for the longest suffix. */}}
{{- define "cacheproxy.name" -}}
{{- $name := ternary .Release.Name (printf "%s-cacheproxy" .Release.Name) (contains "cacheproxy" .Release.Name) -}}
{{- if gt (len $name) 43 -}}
{{- printf "%s-%s" (trunc 34 $name) (sha256sum $name | trunc 8) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* These two take a list of the root and a component. */}}
{{- define "cacheproxy.selector" -}}
app.kubernetes.io/name: cacheproxy
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "cacheproxy.labels" -}}
{{ include "cacheproxy.selector" . }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "cacheproxy.processFile" -}}
{{- $listeners := list -}}
{{- range .Values.listeners -}}
{{- $listeners = append $listeners (set (omit . "name" "port" "servicePort") "address" (printf "0.0.0.0:%d" (int .port))) -}}
{{- end -}}
{{- $etcd := merge (deepCopy .Values.etcd) (dict "prefix" (printf "/cacheproxy/%s/%s" .Release.Namespace .Release.Name)) -}}
{{- merge (dict "admin" "0.0.0.0:9150" "etcd" $etcd "listeners" $listeners) .Values.config | toYaml -}}
{{- end -}}

{{- define "cacheproxy.invalidatorFile" -}}
{{- $file := set (deepCopy .Values.invalidator.config) "admin" "0.0.0.0:9151" -}}
{{- range .Values.listeners -}}
{{- if and (not $file.target.address) (eq .protocol $file.target.protocol) -}}
{{- $_ := set $file.target "address" (printf "%s:%d" (include "cacheproxy.name" $) (int (.servicePort | default .port))) -}}
{{- end -}}
{{- end -}}
{{- $_ := required "invalidator.config.target needs an address, since no listener has its protocol" $file.target.address -}}
{{- toYaml $file -}}
{{- end -}}

{{/* What every pod has. */}}
{{- define "cacheproxy.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
priorityClassName: {{ quote .Values.priorityClassName }}
{{- end -}}

{{/* What every container has. */}}
{{- define "cacheproxy.container" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Takes a list of the root and a component. */}}
{{- define "cacheproxy.spread" -}}
topologySpreadConstraints:
{{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
  - maxSkew: 1
    topologyKey: {{ . }}
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "cacheproxy.selector" $ | nindent 8 }}
{{- end }}
{{- end -}}

{{/* Takes a list of a ConfigMap's name and secrets, which go beside its file. */}}
{{- define "cacheproxy.configVolume" -}}
- name: config
  projected:
    sources:
      - configMap: {name: {{ first . }}}
      {{- range last . }}
      - secret:
          name: {{ quote .secret }}
          items: [{key: {{ quote .key }}, path: {{ printf "secrets/%s" .path | quote }}}]
      {{- end }}
{{- end -}}
