# For promtool. Each case has series that must fire and near misses that must not.
rule_files: [../../monitoring/alerts.yaml]
tests:
  - name: a failing table fires after five minutes, unless it is parked or paused, or its server is at fault
    interval: 1m
    input_series:
      - {series: 'sidecar_backoff_seconds{tenant="a", table="t", scope="table"}', values: 0+60x10}
      - {series: 'sidecar_lane_state{tenant="a", table="t", state="backoff"}', values: 1x10}
      - {series: 'sidecar_backoff_seconds{tenant="a", table="parked", scope="table"}', values: 0+60x10}
      - {series: 'sidecar_lane_state{tenant="a", table="parked", state="parked"}', values: 1x10}
      - {series: 'sidecar_backoff_seconds{tenant="c", table="paused", scope="server"}', values: 0+60x10}
      - {series: 'sidecar_lane_state{tenant="c", table="paused", state="paused"}', values: 1x10}
      - {series: 'sidecar_backoff_seconds{tenant="b", table="t", scope="server"}', values: 0+60x10}
      - {series: 'sidecar_backoff_seconds{tenant="b", table="u", scope="server"}', values: 0+60x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: SidecarTableFailing}
      - {eval_time: 5m, alertname: SidecarServerFailing}
      - eval_time: 6m
        alertname: SidecarTableFailing
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, table: t, scope: table}
            exp_annotations: {summary: t of tenant a has refused inserts for 6m 0s}
      - eval_time: 6m
        alertname: SidecarServerFailing
        exp_alerts:
          - exp_labels: {severity: critical, tenant: b, scope: server}
            exp_annotations: {summary: ClickHouse has failed tenant b for 6m 0s}
      - {eval_time: 20m, alertname: SidecarTableParked}
      - eval_time: 6m
        alertname: SidecarTableParked
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, table: parked, state: parked}
            exp_annotations: {summary: Rows for parked of tenant a are being parked}

  - name: a replica that stays down fires with no rows waiting; a restart does not
    interval: 1m
    input_series:
      - {series: 'sidecar_server_up{tenant="a", url="http://one"}', values: 1 0x5}
      - {series: 'sidecar_server_up{tenant="a", url="http://two"}', values: 1 0 1x4}
    alert_rule_test:
      - {eval_time: 2m, alertname: SidecarServerDown}
      - eval_time: 3m
        alertname: SidecarServerDown
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, url: "http://one"}
            exp_annotations: {summary: "ClickHouse at http://one does not answer tenant a"}

  - name: a stall is a healthy table that does not move; one that is catching up or failing is not
    interval: 1m
    input_series:
      - {series: 'sidecar_oldest_row_seconds{tenant="a", table="t"}', values: 0+60x70}
      - {series: 'sidecar_lane_state{tenant="a", table="t", state="ok"}', values: 1x70}
      - {series: 'sidecar_oldest_row_seconds{tenant="behind", table="t"}', values: 900x70}
      - {series: 'sidecar_lane_state{tenant="behind", table="t", state="ok"}', values: 1x70}
      - {series: 'sidecar_rows_delivered_total{tenant="behind", table="t"}', values: 0+100x70}
      - {series: 'sidecar_oldest_row_seconds{tenant="failing", table="t"}', values: 900x70}
      - {series: 'sidecar_lane_state{tenant="failing", table="t", state="backoff"}', values: 1x70}
    alert_rule_test:
      - {eval_time: 12m, alertname: SidecarTenantStalled}
      - eval_time: 13m
        alertname: SidecarTenantStalled
        exp_alerts:
          - exp_labels: {severity: critical, tenant: a}
            exp_annotations:
              summary: Rows are not moving for 1 of the healthy tables of tenant a
      - {eval_time: 60m, alertname: SidecarBacklogOld}
      - eval_time: 61m
        alertname: SidecarBacklogOld
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, table: t}
            exp_annotations: {summary: A row for t of tenant a has waited 1h 1m 0s}

  - name: a loss fires at once and until it is acknowledged; a lane must be stuck for longer than an election
    interval: 1m
    input_series:
      - {series: 'sidecar_lane_loss{tenant="a", table="t"}', values: _ 1x30 stale}
      - {series: 'sidecar_lane_stuck{tenant="a", table="t", why="stalled"}', values: 1x10}
      - {series: 'sidecar_lane_stuck{tenant="a", table="u", why="unavailable"}', values: _ _ 1 stale}
    alert_rule_test:
      - eval_time: 1m
        alertname: SidecarRowsLost
        exp_alerts:
          - exp_labels: {severity: critical, tenant: a, table: t}
            exp_annotations: {summary: NATS has lost rows for t of tenant a}
      - {eval_time: 33m, alertname: SidecarRowsLost}
      - {eval_time: 1m, alertname: SidecarTableStuck}
      - eval_time: 4m
        alertname: SidecarTableStuck
        exp_alerts:
          - exp_labels: {severity: critical, tenant: a, table: t, why: stalled}
            exp_annotations: {summary: t of tenant a is stuck (stalled)}

  - name: a counter's very first event fires, as does a later one, but not a gap in the scrapes
    interval: 1m
    input_series:
      - series: 'sidecar_rows_dead_lettered_total{tenant="a", table="t", reason="bad_row"}'
        values: &events _x5 3x19 _x10 3x19 4x19
      - {series: 'sidecar_rows_dropped_total{tenant="a", table="t"}', values: *events}
      - {series: 'sidecar_plugin_failures_total{plugin="mine", hook="setup"}', values: *events}
    alert_rule_test:
      - eval_time: 6m
        alertname: SidecarDeadLettersRising
        exp_alerts: &dead
          - exp_labels: {severity: warning, tenant: a, table: t, reason: bad_row}
            exp_annotations: {summary: Rows for t of tenant a became dead letters (bad_row)}
      - {eval_time: 20m, alertname: SidecarDeadLettersRising}
      - {eval_time: 43m, alertname: SidecarDeadLettersRising}
      - {eval_time: 56m, alertname: SidecarDeadLettersRising, exp_alerts: *dead}
      - eval_time: 6m
        alertname: SidecarRowsDropped
        exp_alerts: &dropped
          - exp_labels: {severity: critical, tenant: a, table: t}
            exp_annotations: {summary: Dead letters of t of tenant a were deleted to make room}
      - {eval_time: 43m, alertname: SidecarRowsDropped}
      - {eval_time: 56m, alertname: SidecarRowsDropped, exp_alerts: *dropped}
      - eval_time: 6m
        alertname: SidecarPluginFailing
        exp_alerts: &plugin
          - exp_labels: {severity: warning, plugin: mine, hook: setup}
            exp_annotations: {summary: Plugin mine failed in setup}
      - {eval_time: 43m, alertname: SidecarPluginFailing}
      - {eval_time: 56m, alertname: SidecarPluginFailing, exp_alerts: *plugin}

  - name: each budget fires by itself, and a short burst does not
    interval: 1m
    input_series:
      - {series: 'sidecar_lane_fill_ratio{tenant="a", table="t", budget="queue"}', values: 0.9 0.5 0.9x5}
      - {series: 'sidecar_lane_fill_ratio{tenant="a", table="t", budget="dead_letters"}', values: 0.8x7}
      - {series: 'sidecar_lane_fill_ratio{tenant="a", table="u", budget="dead_letters"}', values: 0 0 1x5}
    alert_rule_test:
      - {eval_time: 3m, alertname: SidecarBufferNearFull}
      - {eval_time: 3m, alertname: SidecarDeadLettersNearFull}
      - eval_time: 4m
        alertname: SidecarBufferNearFull
        exp_alerts:
          - exp_labels: {severity: critical, tenant: a, table: t, budget: queue}
            exp_annotations: {summary: The buffer of t of tenant a is 90% full}
      - eval_time: 4m
        alertname: SidecarDeadLettersNearFull
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, table: u, budget: dead_letters}
            exp_annotations: {summary: The dead letters of u of tenant a are 100% full}

  - name: lasting 503s fire; a burst of them does not, nor do the clients' own mistakes
    interval: 1m
    input_series:
      - {series: 'sidecar_requests_refused_total{tenant="a", status="503"}', values: 0+5x10}
      - {series: 'sidecar_requests_refused_total{tenant="b", status="503"}', values: 0 50x10}
      - {series: 'sidecar_requests_refused_total{tenant="a", status="400"}', values: 0+5x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: SidecarRefusingInserts}
      - eval_time: 7m
        alertname: SidecarRefusingInserts
        exp_alerts:
          - exp_labels: {severity: critical, tenant: a, status: "503"}
            exp_annotations: {summary: Clients of tenant a keep getting 503}

  - name: a table whose requests keep getting 4xx fires; one mistake does not, nor do 503s
    interval: 1m
    input_series:
      - {series: 'sidecar_table_requests_refused_total{tenant="a", table="t", status="400"}', values: 0+5x10}
      - {series: 'sidecar_table_requests_refused_total{tenant="a", table="once", status="400"}', values: 0 1x10}
      - {series: 'sidecar_table_requests_refused_total{tenant="a", table="full", status="503"}', values: 0+5x10}
    alert_rule_test:
      - {eval_time: 5m, alertname: SidecarRequestsRejected}
      - eval_time: 7m
        alertname: SidecarRequestsRejected
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, table: t}
            exp_annotations: {summary: "Requests for t of tenant a keep being rejected, and their rows are not kept"}

  - name: inserts that keep passing through fire; one does not, nor do queries or a table that asks for it
    interval: 1m
    input_series:
      - {series: 'sidecar_passthrough_requests_total{tenant="a", table="t", reason="login"}', values: 0+1x20}
      - {series: 'sidecar_passthrough_requests_total{tenant="a", table="once", reason="login"}', values: 0 1x20}
      - {series: 'sidecar_passthrough_requests_total{tenant="a", table="u", reason="unbuffered"}', values: 0+1x20}
      - {series: 'sidecar_passthrough_requests_total{tenant="a", reason="query"}', values: 0+1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: SidecarInsertsNotBuffered}
      - eval_time: 18m
        alertname: SidecarInsertsNotBuffered
        exp_alerts:
          - exp_labels: {severity: warning, tenant: a, table: t, reason: login}
            exp_annotations: {summary: "Inserts into t of tenant a keep passing through (login), so an outage would fail them"}

  - name: a sidecar's own troubles fire, and another program's target does not
    interval: 1m
    input_series:
      - {series: 'sidecar_nats_up{instance="cut-off"}', values: 1 0x20}
      - {series: 'sidecar_nats_up{instance="blip"}', values: 1 0 1x20}
      - {series: 'sidecar_nats_up{instance="dead"}', values: 1 stale}
      - {series: 'up{instance="dead"}', values: 1 0x20}
      - {series: 'up{instance="other"}', values: 1 0x20}
      - {series: 'sidecar_settings_rejected{instance="typo"}', values: 0 1x20}
      - {series: 'sidecar_settings_rejected{instance="mended"}', values: 0 1 1 0x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: SidecarNatsDown}
      - {eval_time: 5m, alertname: SidecarDown}
      - {eval_time: 5m, alertname: SidecarSettingsRejected}
      - eval_time: 3m
        alertname: SidecarNatsDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: cut-off}
            exp_annotations: {summary: cut-off cannot store rows in NATS}
      - eval_time: 20m
        alertname: SidecarDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: dead}
            exp_annotations: {summary: dead does not answer scrapes}
      - eval_time: 20m
        alertname: SidecarSettingsRejected
        exp_alerts:
          - exp_labels: {severity: warning, instance: typo}
            exp_annotations: {summary: "typo rejected its new settings, and runs on the old ones"}
