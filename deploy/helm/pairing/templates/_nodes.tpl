{{/* The nodes of a sweep, with commas between. Nothing for a pair. */}}
{{- define "pairing.sweptNodes" -}}
{{- $names := .Values.nodes | toStrings -}}
{{- if and (or .Values.nodes .Values.selector) (or .Values.suspect .Values.reference) -}}
  {{- fail "set suspect and reference for a pair, or else nodes or selector for a sweep" -}}
{{- end -}}
{{- if .Values.selector -}}
  {{- range $node := (lookup "v1" "Node" "" "").items -}}
    {{- $labels := $node.metadata.labels | default dict -}}
    {{- $matches := true -}}
    {{- range $key, $value := $.Values.selector -}}
      {{- $matches = and $matches (hasKey $labels $key) (eq (get $labels $key) (toString $value)) -}}
    {{- end -}}
    {{- if $matches }}{{ $names = append $names $node.metadata.name }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- $names = uniq $names -}}
{{- if and (or .Values.nodes .Values.selector) (lt (len $names) 2) -}}
  {{- fail (printf "a sweep needs two nodes or more, and has %d; a selector finds none without a cluster" (len $names)) -}}
{{- end -}}
{{- join "," $names -}}
{{- end -}}
