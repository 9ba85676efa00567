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
