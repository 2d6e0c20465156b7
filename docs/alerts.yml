# Example Prometheus rules. They expect the job name of monitoring.md; fit the thresholds to your fleet.
groups:
  - name: llamasup
    rules:
      - alert: LlamasupDown
        expr: up{job="llamasup"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the scraper's key."

      - alert: LlamasupPoolDown
        expr: sum without (state) (llamasup_pool_targets{state=~"ready|busy|resting"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No target of {{ $labels.pool }} is healthy. See llamasup explain {{ $labels.pool }}."

      - alert: LlamasupServerDown
        expr: llamasup_server_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.server }} is down. llamasup status says why."

      - alert: LlamasupPeerDown
        expr: llamasup_peer_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach {{ $labels.peer }}."

      - alert: LlamasupRequestsFail
        expr: |
          sum by (instance) (rate(llamasup_requests_total{outcome=~"upstream_failed|load_failed|no_target|vram_busy|queue_full"}[10m]))
            / sum by (instance) (rate(llamasup_requests_total[10m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests on {{ $labels.instance }} fail."

      - alert: LlamasupBreakerOpen
        # By its average, so that one that closes briefly after each good probe is caught too.
        expr: avg_over_time(llamasup_breaker_open[15m]) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} keeps failing. See llamasup explain {{ $labels.target }}."

      - alert: LlamasupKeyRejected
        expr: llamasup_keys{state="rejected"} > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} refused {{ $value }} of its keys. They are out until a reload."

      - alert: LlamasupAtCeiling
        expr: |
          sum by (instance, server) (
            label_replace(rate(llamasup_requests_total{outcome="ok"}[15m]), "server", "$1", "target", "([^/]+)/.*")
          ) > on (instance, server) 0.9 * llamasup_ceiling_requests_per_second
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.server }} takes all that its limits allow. A higher weight will change nothing."

      - alert: LlamasupInteractiveWaits
        expr: llamasup_longest_wait_seconds{priority="interactive"} > 120
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "An interactive request has waited {{ $value | humanizeDuration }}. llamasup status says why."

      - alert: LlamasupModelFails
        expr: increase(llamasup_model_failures_total[30m]) > 1.5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.target }} crashed, or failed to load, more than once in 30 minutes."

      - alert: LlamasupSwapsTooMuch
        expr: rate(llamasup_swap_seconds_total[30m]) > 0.25
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} swaps {{ $value | humanizePercentage }} of the time. Set max_wait to auto."

      - alert: LlamasupModelSpilled
        expr: llamasup_server_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The driver moved a model of {{ $labels.server }} to system RAM, so it is slow."

      - alert: LlamasupBatchStuck
        expr: llamasup_batches{state="waiting"} > 0 unless on (instance) delta(llamasup_batch_lines_left[1h]) != 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A batch waits, and no line has finished for an hour. See llamasup batch list."

      - alert: LlamasupLeftPaused
        expr: llamasup_paused{by="hand"} == 1
        for: 12h
        labels: {severity: info}
        annotations:
          summary: "Background work on {{ $labels.instance }} has been paused by hand for 12 hours."

      - alert: LlamasupReloadRefused
        expr: llamasup_reload_refused == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The config on disk was refused, so a restart may fail. See llamasup check."
