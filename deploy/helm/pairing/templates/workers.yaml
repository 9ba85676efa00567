{{- range $role := list "reference" "suspect" }}
{{- $node := required (printf "set %s to a node's name" $role) (index $.Values $role) }}
---
{{ include "pairing.job" (dict "root" $ "component" $role "node" $node) }}
          args:
            - worker
            - --role={{ $role }}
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
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        {{- with $.Values.stateDir }}
        - name: state
          hostPath: {path: {{ . | quote }}, type: Directory}
        {{- end }}
{{- end }}
