# Findings carry injected="true" for a drill. Route on that label before anything acts on a node.
groups:
  - name: pairing
    rules:
      - alert: PairingMismatch
        expr: >-
          (sum by (pair) (last_over_time(pairing_tensors_mismatched_total[1h])) > 0)
          * on (pair) group_left (injected) max by (pair, injected) (last_over_time(pairing_run_info[1h]))
        labels:
          severity: warning
        annotations:
          summary: "Pair {{ $labels.pair }} has {{ $value }} mismatched tensors"
      - alert: PairingFaultyNode
        expr: >-
          max by (pair, role, hostname, Hostname, UUID) (last_over_time(pairing_culprit_info[1h]))
          * on (pair) group_left (injected) max by (pair, injected) (last_over_time(pairing_run_info[1h]))
          and on (pair) last_over_time(pairing_verdict{verdict="faulty"}[1h]) == 1
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.Hostname }} computes wrong values; take it out of service"
      - alert: PairingSweptNodeFaulty
        expr: >-
          (max by (pair, node, hostname, Hostname) (last_over_time(pairing_node_verdict{verdict="faulty"}[1h])) == 1)
          * on (pair) group_left (injected) max by (pair, injected) (last_over_time(pairing_run_info[1h]))
        labels:
          severity: critical
        annotations:
          summary: "Sweep {{ $labels.pair }} convicted {{ $labels.node }}; take it out of service"
      - alert: PairingCheckFailed
        expr: sum by (pair, hostname, Hostname, check) (increase(pairing_check_failures_total[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "A {{ $labels.check }} check failed on {{ $labels.Hostname }}; that is a suspicion, not a verdict"
      # A job takes a while to reach its first steps, and to come back after a restart.
      - alert: PairingNotWatched
        expr: max by (pair, hostname, Hostname) (pairing_watch_active) == 0 and on (pair) pairing_running == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The job {{ $labels.pair }} is not being watched on {{ $labels.Hostname }}"
      - alert: PairingStalled
        expr: max by (pair) (pairing_stalled) == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Pair {{ $labels.pair }} has stopped comparing"
      # A run that ends between two scrapes looks the same, so give the coordinator --linger.
      - alert: PairingCoordinatorGone
        expr: max by (pair) (last_over_time(pairing_running[1h])) == 1 unless on (pair) pairing_running
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The coordinator of {{ $labels.pair }} went away before its run ended"
      - alert: PairingLossSpike
        expr: sum by (pair, role) (increase(pairing_loss_spikes_total[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.role }} of {{ $labels.pair }} had a loss spike"
