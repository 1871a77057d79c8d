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
      - alert: KMMNodesUnhealthy
        # They have had their deadline already. This gives a quick repair time to work.
        expr: max by (namespace, name) (kmm_module_unhealthy_nodes) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The driver of {{ $labels.namespace }}/{{ $labels.name }} is broken on {{ $value }} nodes.
          description: "For the nodes and their faults: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMNodesQuarantined
        expr: max by (namespace, name) (kmm_module_held_nodes{state="Quarantined"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: No repair of {{ $labels.namespace }}/{{ $labels.name }} has helped {{ $value }} nodes.
          description: "They take no work until they recover, or until: kmm repair retry NODE"
      - alert: KMMNodeNeedsReboot
        expr: max by (namespace, name) (kmm_module_held_nodes{state="NeedsReboot"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The driver of {{ $labels.namespace }}/{{ $labels.name }} has crashed in a node's kernel.
          description: "It stays tainted until you reboot it. For its name: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMRolloutFailed
        expr: |
          max by (namespace, name) (kmm_rollout_failed) == 1
          unless max by (namespace, name) (kmm_rollout_aborted) == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The rollout of {{ $labels.namespace }}/{{ $labels.name }} has stopped.
          description: A node did not become healthy with the new revision. Correct the Module, undo the edit, or retry.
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
      - alert: KMMRemovalHeld
        expr: max by (namespace, name) (kmm_module_held_nodes{state="RemovalHeld"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes would lose the driver of {{ $labels.namespace }}/{{ $labels.name }}."
          description: "maxRemovals holds them. Undo the change, or run: kmm rollout approve -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMDrainTimedOut
        # A deferred node is tried again and again, so the state alone would come and go.
        expr: max by (namespace, name) (max_over_time(kmm_module_held_nodes{state="Deferred"}[1h])) > 0
          and max by (namespace, name) (kmm_module_condition{condition="Ready"}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The rollout of {{ $labels.namespace }}/{{ $labels.name }} had to put off a node.
          description: "For the Pod that blocks it: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMNodesSkipped
        expr: max by (namespace, name) (kmm_module_held_nodes{state="Skipped"}) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The rollout of {{ $labels.namespace }}/{{ $labels.name }} cannot start on {{ $value }} nodes.
          description: "They may be cordoned, tainted or down: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMDriverConflict
        expr: max by (namespace, name) (kmm_module_held_nodes{state=~"WaitingForOwner|SharedDriver"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Another Module has the kernel module or DRA driver of {{ $labels.namespace }}/{{ $labels.name }}.
          description: "For its name: kmm status -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMComingKernelUnserved
        # A build that is going well gets longer than one that has failed.
        expr: |
          max by (namespace, name, kernel, state) (kmm_module_coming_kernel_nodes{state=~"No.+|.+Failed"}) > 0
          or max by (namespace, name, kernel, state) (
            kmm_module_coming_kernel_nodes{state!="Prepared"} and kmm_module_coming_kernel_nodes offset 1h
          ) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has no driver for {{ $labels.kernel }}, which {{ $value }} nodes have installed."
          description: "{{ $labels.state }}. For the cause: kmm kernels -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMRebootHoldExpired
        expr: max by (namespace, name) (kmm_module_reboot_holds{state="expired"}) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes may now reboot, and lose the driver of {{ $labels.namespace }}/{{ $labels.name }}."
          description: "holdReboots has run out. For the cause: kmm kernels -n {{ $labels.namespace }} {{ $labels.name }}"
      - alert: KMMReconcileErrors
        expr: sum by (controller) (rate(controller_runtime_reconcile_errors_total{job="$JOB"}[20m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: KMM's {{ $labels.controller }} controller keeps failing.
          description: The manager's log has the errors.
