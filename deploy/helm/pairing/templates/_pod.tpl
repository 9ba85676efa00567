{{/* A Job runs once: a retry could turn a bad node's verdict into a pass. Takes root, component and node. */}}
{{- define "pairing.job" -}}
{{- $values := .root.Values -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .root.Release.Name }}-{{ .component }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: pairing
        app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
        app.kubernetes.io/component: {{ .component }}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $values.imagePullSecrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchFields:
                  - {key: metadata.name, operator: In, values: [{{ .node | quote }}]}
      tolerations:
        - {key: node.kubernetes.io/unschedulable, operator: Exists}
        - {key: {{ $values.gpuResource | quote }}, operator: Exists}
        {{- range $values.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: {{ .component }}
          image: {{ required "set image to one built from the Dockerfile" $values.image | quote }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - name: PAIRING_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ $values.token.secretName | quote }}, key: {{ $values.token.key | quote }}}
{{- end }}
