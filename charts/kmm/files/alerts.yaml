groups:
  - name: kmm
    rules:
      - alert: KMMManagerDown
        expr: absent(up{job="$JOB"} == 1) or max(leader_election_master_status{job="$JOB"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No KMM manager is at work.
          description: Loaded drivers stay, but a node that reboots gets none.
      - alert: KMMModuleDegraded
        expr: max by (namespace, name) (kmm_module_condition{condition="Degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Module {{ $labels.namespace }}/{{ $labels.name }} is failing.
          description: "For the cause: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMRolloutFailed
        expr: max by (namespace, name) (kmm_rollout_failed) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The rollout of {{ $labels.namespace }}/{{ $labels.name }} has stopped.
          description: A node missed its deadline with the new driver. Correct the Module, or retry.
      - alert: KMMRolloutStalled
        # Nodes have been upgrading for an hour, and the number of those that are done stood still.
        expr: |
          min by (namespace, name) (min_over_time(kmm_rollout_nodes{state="upgrading"}[1h])) > 0
          and max by (namespace, name) (kmm_rollout_nodes{state="upgrading"} offset 1h) > 0
          and max by (namespace, name) (kmm_rollout_nodes{state="upgrading"}) > 0
          and max by (namespace, name) (max_over_time(kmm_rollout_nodes{state="updated"}[1h]))
            == min by (namespace, name) (min_over_time(kmm_rollout_nodes{state="updated"}[1h]))
          unless max by (namespace, name) (kmm_rollout_paused) == 1
          unless max by (namespace, name) (kmm_rollout_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: The rollout of {{ $labels.namespace }}/{{ $labels.name }} finished no node in an hour.
          description: "For what it awaits: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMReconcileErrors
        expr: sum by (controller) (rate(controller_runtime_reconcile_errors_total{job="$JOB"}[20m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: KMM's {{ $labels.controller }} controller keeps failing.
          description: The manager's log has the errors.
