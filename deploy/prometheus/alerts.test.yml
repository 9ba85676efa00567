# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a fault fires at once, and outlasts its coordinator
    interval: 1m
    input_series:
      - { series: 'pairing_run_info{pair="a", injected="false"}', values: 1 1 1 stale }
      - { series: 'pairing_tensors_mismatched_total{pair="a", rank="0"}', values: 0 0 0 stale }
      - { series: 'pairing_tensors_mismatched_total{pair="a", rank="1"}', values: 0 0 3 stale }
      - { series: 'pairing_culprit_info{pair="a", role="suspect", hostname="n7", Hostname="n7", UUID="GPU-1"}', values: _ _ 1 stale }
      - { series: 'pairing_verdict{pair="a", verdict="faulty"}', values: 0 0 1 stale }
    alert_rule_test:
      - { eval_time: 1m, alertname: PairingMismatch }
      - { eval_time: 1m, alertname: PairingFaultyNode }
      - eval_time: 2m
        alertname: PairingMismatch
        exp_alerts:
          - exp_labels: { pair: a, injected: "false", severity: warning }
            exp_annotations: { summary: Pair a has 3 mismatched tensors }
      - eval_time: 30m
        alertname: PairingFaultyNode
        exp_alerts:
          - exp_labels: { pair: a, role: suspect, hostname: n7, Hostname: n7, UUID: GPU-1, injected: "false", severity: critical }
            exp_annotations: { summary: n7 computes wrong values; take it out of service }
  - name: an accusation that the run takes back stops firing
    interval: 1m
    input_series:
      - { series: 'pairing_run_info{pair="a", injected="false"}', values: 1 1 1 }
      - { series: 'pairing_culprit_info{pair="a", role="suspect", Hostname="n7"}', values: 1 stale }
      - { series: 'pairing_verdict{pair="a", verdict="faulty"}', values: 1 0 0 }
    alert_rule_test:
      - { eval_time: 2m, alertname: PairingFaultyNode }
  - name: silence fires, but a pause and a clean end do not
    interval: 1m
    input_series:
      - { series: 'pairing_stalled{pair="stuck"}', values: 0 1 1 1 1 }
      - { series: 'pairing_stalled{pair="paused"}', values: 0 0 0 1 0 }
      - { series: 'pairing_running{pair="killed"}', values: 1 1 stale }
      - { series: 'pairing_running{pair="ended"}', values: 1 0 stale }
      - { series: 'pairing_running{pair="alive"}', values: 1 1 1 1 1 }
    alert_rule_test:
      - eval_time: 3m
        alertname: PairingStalled
        exp_alerts:
          - exp_labels: { pair: stuck, severity: warning }
            exp_annotations: { summary: Pair stuck has stopped comparing }
      - eval_time: 4m
        alertname: PairingCoordinatorGone
        exp_alerts:
          - exp_labels: { pair: killed, severity: warning }
            exp_annotations: { summary: The coordinator of killed went away before its run ended }
  - name: a spike fires for its own side
    interval: 1m
    input_series:
      - { series: 'pairing_loss_spikes_total{pair="a", role="reference"}', values: 0 0 0 }
      - { series: 'pairing_loss_spikes_total{pair="a", role="suspect"}', values: 0 0 1 }
    alert_rule_test:
      - eval_time: 2m
        alertname: PairingLossSpike
        exp_alerts:
          - exp_labels: { pair: a, role: suspect, severity: warning }
            exp_annotations: { summary: The suspect of a had a loss spike }
  - name: a sweep fires for each node that is convicted, and for no other
    interval: 1m
    input_series:
      - { series: 'pairing_run_info{pair="s", injected="false"}', values: 1 1 stale }
      - { series: 'pairing_node_verdict{pair="s", node="n1", Hostname="n1", verdict="faulty"}', values: 0 1 stale }
      - { series: 'pairing_node_verdict{pair="s", node="n2", Hostname="n2", verdict="faulty"}', values: 0 0 stale }
      - { series: 'pairing_node_verdict{pair="s", node="n2", Hostname="n2", verdict="diverged"}', values: 1 1 stale }
    alert_rule_test:
      - { eval_time: 0m, alertname: PairingSweptNodeFaulty }
      - eval_time: 30m
        alertname: PairingSweptNodeFaulty
        exp_alerts:
          - exp_labels: { pair: s, node: n1, Hostname: n1, injected: "false", severity: critical }
            exp_annotations: { summary: Sweep s convicted n1; take it out of service }
  - name: a watch's failed check fires, and so does a node that has long gone unwatched
    interval: 1m
    input_series:
      - { series: 'pairing_running{pair="w"}', values: 1x20 }
      - { series: 'pairing_watch_active{pair="w", hostname="n1", Hostname="n1"}', values: 0x5 1x14 }
      - { series: 'pairing_watch_active{pair="w", hostname="n2", Hostname="n2"}', values: 1 0x19 }
      - { series: 'pairing_check_failures_total{pair="w", hostname="n1", Hostname="n1", check="repeat"}', values: 0x9 1x10 }
    alert_rule_test:
      - { eval_time: 8m, alertname: PairingCheckFailed }
      - eval_time: 12m
        alertname: PairingCheckFailed
        exp_alerts:
          - exp_labels: { pair: w, hostname: n1, Hostname: n1, check: repeat, severity: warning }
            exp_annotations: { summary: "A repeat check failed on n1; that is a suspicion, not a verdict" }
      - eval_time: 18m
        alertname: PairingNotWatched
        exp_alerts:
          - exp_labels: { pair: w, hostname: n2, Hostname: n2, severity: warning }
            exp_annotations: { summary: The job w is not being watched on n2 }
