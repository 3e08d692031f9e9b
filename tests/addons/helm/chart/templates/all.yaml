{{- if .Values.complain }}{{ fail (printf "will not take %s" .Values.complain) }}{{ end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  version: {{ .Chart.Version }}
  values: {{ toJson .Values | quote }}
{{- if .Values.broken }}
---
# Only the API refuses it, so the release fails halfway.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-broken
data:
  not a key: ""
{{- end }}
{{- if and .Values.slow (not (lookup "v1" "ConfigMap" .Release.Namespace "hurry")) }}
---
# helm waits for it, and it never runs.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-hook
  annotations:
    helm.sh/hook: {{ .Values.slow }}
spec:
  suspend: true
  template:
    spec:
      restartPolicy: Never
      containers: [{name: never, image: test.local/none}]
{{- end }}
