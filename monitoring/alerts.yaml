# Each alert has an entry in docs/runbook.md.
#
# A labelled counter appears with its first event, which increase() cannot see. The rules on counters
# therefore also fire for a series that is new: `or (x unless last_over_time(x[1h] offset WINDOW))`.
groups:
  - name: ingest-sidecar
    rules:
      - alert: SidecarTableFailing
        expr: |
          sidecar_backoff_seconds{scope="table"} > 300
          unless ignoring (scope, state) sidecar_lane_state{state=~"parked|paused"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.table }} of tenant {{ $labels.tenant }} has refused inserts for {{ $value | humanizeDuration }}"

      - alert: SidecarServerFailing
        expr: |
          max without (table) (
            sidecar_backoff_seconds{scope="server"}
            unless ignoring (scope, state) sidecar_lane_state{state="paused"}
          ) > 300
        labels: {severity: critical}
        annotations:
          summary: "ClickHouse has failed tenant {{ $labels.tenant }} for {{ $value | humanizeDuration }}"

      - alert: SidecarServerDown
        expr: sidecar_server_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "ClickHouse at {{ $labels.url }} does not answer tenant {{ $labels.tenant }}"

      - alert: SidecarTenantStalled
        expr: |
          count without (table) (
            sidecar_oldest_row_seconds > 600
            and ignoring (state) sidecar_lane_state{state="ok"}
            unless increase(sidecar_rows_delivered_total[10m]) > 0
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Rows are not moving for {{ $value }} of the healthy tables of tenant {{ $labels.tenant }}"

      - alert: SidecarTableStuck
        expr: sidecar_lane_stuck == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.table }} of tenant {{ $labels.tenant }} is stuck ({{ $labels.why }})"

      - alert: SidecarRowsLost
        expr: sidecar_lane_loss == 1
        labels: {severity: critical}
        annotations:
          summary: "NATS has lost rows for {{ $labels.table }} of tenant {{ $labels.tenant }}"

      - alert: SidecarBacklogOld
        expr: sidecar_oldest_row_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "A row for {{ $labels.table }} of tenant {{ $labels.tenant }} has waited {{ $value | humanizeDuration }}"

      - alert: SidecarTableParked
        expr: sidecar_lane_state{state="parked"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Rows for {{ $labels.table }} of tenant {{ $labels.tenant }} are being parked"

      - alert: SidecarDeadLettersRising
        expr: |
          increase(sidecar_rows_dead_lettered_total[10m]) > 0
          or (sidecar_rows_dead_lettered_total > 0 unless last_over_time(sidecar_rows_dead_lettered_total[1h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: "Rows for {{ $labels.table }} of tenant {{ $labels.tenant }} became dead letters ({{ $labels.reason }})"

      - alert: SidecarBufferNearFull
        expr: sidecar_lane_fill_ratio{budget="queue"} > 0.8
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The buffer of {{ $labels.table }} of tenant {{ $labels.tenant }} is {{ $value | humanizePercentage }} full"

      - alert: SidecarDeadLettersNearFull
        expr: sidecar_lane_fill_ratio{budget="dead_letters"} > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The dead letters of {{ $labels.table }} of tenant {{ $labels.tenant }} are {{ $value | humanizePercentage }} full"

      - alert: SidecarRowsDropped
        expr: |
          increase(sidecar_rows_dropped_total[10m]) > 0
          or (sidecar_rows_dropped_total > 0 unless last_over_time(sidecar_rows_dropped_total[1h] offset 10m))
        labels: {severity: critical}
        annotations:
          summary: "Dead letters of {{ $labels.table }} of tenant {{ $labels.tenant }} were deleted to make room"

      - alert: SidecarRefusingInserts
        expr: rate(sidecar_requests_refused_total{status="503"}[2m]) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Clients of tenant {{ $labels.tenant }} keep getting 503"

      - alert: SidecarRequestsRejected
        expr: sum without (status) (rate(sidecar_table_requests_refused_total{status=~"4.."}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests for {{ $labels.table }} of tenant {{ $labels.tenant }} keep being rejected, and their rows are not kept"

      - alert: SidecarInsertsNotBuffered
        expr: |
          rate(sidecar_passthrough_requests_total{table!="", reason!~"unbuffered|select|infile|empty"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Inserts into {{ $labels.table }} of tenant {{ $labels.tenant }} keep passing through ({{ $labels.reason }}), so an outage would fail them"

      - alert: SidecarNatsDown
        expr: sidecar_nats_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot store rows in NATS"

      # Whatever its job is called, a target that exported our metrics is a sidecar.
      - alert: SidecarDown
        expr: up == 0 and last_over_time(sidecar_nats_up[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: SidecarPluginFailing
        expr: |
          increase(sidecar_plugin_failures_total[10m]) > 0
          or (sidecar_plugin_failures_total > 0 unless last_over_time(sidecar_plugin_failures_total[1h] offset 10m))
        labels: {severity: warning}
        annotations:
          summary: "Plugin {{ $labels.plugin }} failed in {{ $labels.hook }}"

      - alert: SidecarSettingsRejected
        expr: sidecar_settings_rejected == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected its new settings, and runs on the old ones"
