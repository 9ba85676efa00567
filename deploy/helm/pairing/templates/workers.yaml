{{- $swept := include "pairing.sweptNodes" . }}
{{- $workers := dict }}
{{- if $swept }}
{{- range $number, $node := splitList "," $swept }}{{ $_ := set $workers (printf "node-%d" $number) $node }}{{ end }}
{{- else }}
{{- range $role := list "reference" "suspect" }}
{{- $_ := set $workers $role (required (printf "set %s to a node's name" $role) (index $.Values $role)) }}
{{- end }}
{{- end }}
{{- range $component, $node := $workers }}
---
{{ include "pairing.job" (dict "root" $ "component" $component "node" $node) }}
          args:
            - worker
            {{- if not $swept }}
            - --role={{ $component }}
            {{- end }}
            - {{ printf "--host=%v" $node | quote }}
            - --coordinator={{ $.Release.Name }}-coordinator:7411
          {{- with $.Values.gpus }}
          resources:
            limits:
              {{ $.Values.gpuResource }}: {{ . }}
          {{- end }}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            {{- if $.Values.stateDir }}
            - {name: state, mountPath: /var/lib/pairing}
            {{- end }}
      {{- with $.Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        {{- with $.Values.stateDir }}
        - name: state
          hostPath: {path: {{ . | quote }}, type: Directory}
        {{- end }}
{{- end }}
