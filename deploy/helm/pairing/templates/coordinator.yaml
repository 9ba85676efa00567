{{- $swept := include "pairing.sweptNodes" . }}
{{- $node := first (splitList "," $swept) }}
{{- if not $swept }}
{{- $node = required "set reference to a healthy node, or nodes or selector for a sweep" .Values.reference }}
{{- if eq (toString $node) (toString .Values.suspect) }}{{ fail "suspect and reference must be different nodes" }}{{ end }}
{{- end }}
# This Job's status is the verdict: Complete only for `match`.
{{ include "pairing.job" (dict "root" . "component" "coordinator" "node" $node) }}
          args:
            {{- if $swept }}
            - sweep
            - {{ printf "--nodes=%s" $swept | quote }}
            {{- else }}
            - coordinator
            {{- end }}
            - "--listen=0.0.0.0:7411"
            - "--http=0.0.0.0:9411"
            - --name={{ .Release.Name }}
            - --out=/runs/{{ .Release.Name }}-{{ now | date "20060102-150405" }}
            - --linger={{ .Values.linger }}
            {{- if not (contains "--preset" (join " " .Values.args)) }}
            - --preset=soak
            {{- end }}
            {{- if and .Values.gpus (not (contains "--device" (join " " .Values.args))) }}
            - --device=cuda
            {{- end }}
            {{- range .Values.args }}
            - {{ . | toString | quote }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: http, containerPort: 9411}
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: {{ .Values.storage.existingClaim | default (printf "%s-runs" .Release.Name) | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  selector:
    app.kubernetes.io/instance: {{ .Release.Name | quote }}
    app.kubernetes.io/component: coordinator
  ports:
    - {name: grpc, port: 7411}
    - {name: http, port: 9411}
{{- if not .Values.storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ .Release.Name }}-runs
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.storage.className }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.storage.size | quote }}
{{- end }}
