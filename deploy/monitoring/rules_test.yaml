# promtool test rules rules_test.yaml. A sample a minute.
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
  - name: "NoUsableBackend: the last backend fails, then the gateway crashes"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_backend_up{instance="a",backend="p"}', values: "0x9"}
      - {series: 'kms_gateway_backend_up{instance="a",backend="s"}', values: "1x4 0 stale"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayNoUsableBackend", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayNoUsableBackend", alertstate="firing"})
        eval_time: 6m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayNoUsableBackend", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{value: 1}]

  - name: "BackendDown: a long failure, but not a blip"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_backend_up{instance="a"}', values: "0 0 1 0x15"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayBackendDown", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayBackendDown", alertstate="firing"})
        eval_time: 14m
        exp_samples: [{value: 1}]

  - name: "KeyringLocked: holds through a crash loop and ends on unlocking"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_keyring_locked{instance="a"}', values: "0 1 stale _ 1 stale 0"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKeyringLocked", alertstate="firing"})
        eval_time: 0m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyringLocked", alertstate="firing"})
        eval_time: 3m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayKeyringLocked", alertstate="firing"})
        eval_time: 5m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayKeyringLocked", alertstate="firing"})
        eval_time: 6m
        exp_samples: []

  - name: "NotReady: gives way to the lock"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_keyring_ready{instance="a"}', values: "1 0x9"}
      - {series: 'kms_gateway_keyring_locked{instance="a"}', values: "0x5 1x4"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayNotReady", alertstate="firing"})
        eval_time: 0m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayNotReady", alertstate="firing"})
        eval_time: 4m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayNotReady", alertstate="firing"})
        eval_time: 7m
        exp_samples: []

  - name: "FewerSlots: until the slot returns"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_key_slots{instance="a"}', values: "1x7 2x9"}
      - {series: 'kms_gateway_key_slots_wanted{instance="a"}', values: "2x17"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayFewerSlots", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayFewerSlots", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayFewerSlots", alertstate="firing"})
        eval_time: 16m
        exp_samples: []

  - name: "WroteWithFewerSlots: outlasts a restart"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{instance="a"}', values: "0x9 1x9 0x9"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 1500m
        exp_samples: [{value: 1}]

  - name: "WroteWithFewerSlots: a write before the first scrape"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{instance="a"}', values: "1x9"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 1m
        exp_samples: [{value: 1}]

  - name: "SlotLost: outlasts a restart"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_slots_lost_total{instance="a"}', values: "0x9 1x9 0x9"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewaySlotLost", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewaySlotLost", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewaySlotLost", alertstate="firing"})
        eval_time: 1500m
        exp_samples: [{value: 1}]

  - name: "LeaseRunningOut: an outage, to its end"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_lease_remaining_seconds{instance="a"}', values: "3600-60x60 0x20 3600x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayLeaseRunningOut", alertstate="firing"})
        eval_time: 25m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayLeaseRunningOut", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayLeaseRunningOut", alertstate="firing"})
        eval_time: 80m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayLeaseRunningOut", alertstate="firing"})
        eval_time: 84m
        exp_samples: []

  - name: "LeaseRunningOut: a lease that was shortened"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_lease_remaining_seconds{instance="a"}', values: "86400x5 3600x30"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayLeaseRunningOut", alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: "KeyIDsDisagree: one node differs for long"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_key_info{instance="a",key_id="x"}', values: "1x50"}
      - {series: 'kms_gateway_key_info{instance="b",key_id="x"}', values: "1x19 stale"}
      - {series: 'kms_gateway_key_info{instance="b",key_id="y"}', values: "_x20 1x30"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKeyIDsDisagree", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyIDsDisagree", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyIDsDisagree", alertstate="firing"})
        eval_time: 36m
        exp_samples: [{value: 1}]

  - name: "KeyIDsDisagree: other keyrings and clusters"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_key_info{instance="a",key_id="x",keyring="k"}', values: "1x20"}
      - {series: 'kms_gateway_key_info{instance="a",key_id="y",keyring="l"}', values: "1x20"}
      - {series: 'kms_gateway_key_info{instance="b",key_id="z",keyring="k",cluster="c"}', values: "1x20"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKeyIDsDisagree", alertstate="firing"})
        eval_time: 20m
        exp_samples: []

  - name: "Turns: one node is late, and one cluster has no rewrapper"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_next_turn_timestamp_seconds{instance="a",cluster="late"}', values: "600x240"}
      - {series: 'kms_gateway_next_turn_timestamp_seconds{instance="b",cluster="c"}', values: "600x9 90000x230"}
      - {series: 'kms_gateway_next_turn_timestamp_seconds{instance="c",cluster="d"}', values: "600x9 90000x230"}
      - {series: 'kms_gateway_rewrap_due{cluster="d"}', values: "0x9 1x9 0x220"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayTurnOverdue", alertstate="firing"})
        eval_time: 69m
        exp_samples: []
      - expr: count by (cluster) (ALERTS{alertname="KMSGatewayTurnOverdue", alertstate="firing"})
        eval_time: 72m
        exp_samples: [{labels: '{cluster="late"}', value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayTurnNotFollowed", alertstate="firing"})
        eval_time: 3h
        exp_samples: []
      - expr: count by (cluster) (ALERTS{alertname="KMSGatewayTurnNotFollowed", alertstate="firing"})
        eval_time: 4h
        exp_samples: [{labels: '{cluster="c"}', value: 1}]

  - name: "Restarting: counts across gaps and versions"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a",version="1"}', values: "1 stale 120 stale"}
      - {series: 'kms_gateway_start_time_seconds{instance="a",version="2"}', values: "_x4 240 stale 360x50"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayRestarting", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayRestarting", alertstate="firing"})
        eval_time: 7m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayRestarting", alertstate="firing"})
        eval_time: 45m
        exp_samples: []

  - name: "Gone: vanishes, and returns upgraded"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a",version="1"}', values: "1x5 stale"}
      - {series: 'kms_gateway_start_time_seconds{instance="a",version="2"}', values: "_x20 1200x9"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 7m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 10m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: "Gone: ends when a new node takes its place"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a"}', values: "1x240 stale"}
      - {series: 'kms_gateway_start_time_seconds{instance="b"}', values: "1x500"}
      - {series: 'kms_gateway_start_time_seconds{instance="c"}', values: "_x255 1x245"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 250m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 256m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 400m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 490m
        exp_samples: []

  - name: "Gone: never fires if the new node comes first"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a"}', values: "1x260 stale"}
      - {series: 'kms_gateway_start_time_seconds{instance="b"}', values: "1x500"}
      - {series: 'kms_gateway_start_time_seconds{instance="c"}', values: "_x240 1x260"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 266m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 400m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 490m
        exp_samples: []

  - name: "Gone: a dead gateway for 3 hours, whatever another cluster gains"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a"}', values: "1x240 stale"}
      - {series: 'kms_gateway_start_time_seconds{instance="b"}', values: "1x500"}
      - {series: 'kms_gateway_start_time_seconds{instance="c",cluster="other"}', values: "_x245 1x255"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 245m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 410m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 425m
        exp_samples: []

  - name: "Gone: never came up"
    interval: 1m
    input_series:
      - {series: 'up{job="kms-gateway",instance="a"}', values: "0x5 1x5"}
      - {series: 'up{job="other",instance="a"}', values: "0x11"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 4m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayGone", alertstate="firing"})
        eval_time: 10m
        exp_samples: []

  - name: "Absent: the last gateway vanishes"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a"}', values: "1x15 stale"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayAbsent", alertstate="firing"})
        eval_time: 15m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayAbsent", alertstate="firing"})
        eval_time: 27m
        exp_samples: [{value: 1}]

  - name: "ReloadRefused: for as long as the file is not mended"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_last_reload_refused{instance="a"}', values: "0x9 1x80 0x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayReloadRefused", alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayReloadRefused", alertstate="firing"})
        eval_time: 11m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayReloadRefused", alertstate="firing"})
        eval_time: 90m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayReloadRefused", alertstate="firing"})
        eval_time: 91m
        exp_samples: []

  - name: "UnreadableData: until it opens again"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_unreadable_keys{instance="a"}', values: "0x4 2x9 0x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayUnreadableData", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayUnreadableData", alertstate="firing"})
        eval_time: 8m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayUnreadableData", alertstate="firing"})
        eval_time: 15m
        exp_samples: []

  - name: "DirectoryUnusable: each directory apart, but not a blip"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_directory_usable{instance="a",directory="stateDir"}', values: "1 0 0 1x20"}
      - {series: 'kms_gateway_directory_usable{instance="a",directory="keyCacheDir"}', values: "1x4 0x9 1x9"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayDirectoryUnusable", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayDirectoryUnusable", alertstate="firing"})
        eval_time: 11m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayDirectoryUnusable", alertstate="firing"})
        eval_time: 15m
        exp_samples: []

  - name: "An old count is no new write, but the same count after a restart is"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{instance="a"}', values: "1x10 stale 1x20"}
      - {series: 'kms_gateway_start_time_seconds{instance="a"}', values: "0x19 1200x12"}
    promql_expr_test:
      - expr: count(kms_gateway:short_writes:rose)
        eval_time: 16m
        exp_samples: []
      - expr: count(kms_gateway:short_writes:rose)
        eval_time: 21m
        exp_samples: [{value: 1}]
      - expr: count(kms_gateway:short_writes:rose)
        eval_time: 30m
        exp_samples: []

  - name: "A healthy direct keyring has no slot or lease series, and no alert"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_start_time_seconds{instance="a"}', values: "0x30"}
      - {series: 'kms_gateway_backend_up{instance="a"}', values: "1x30"}
      - {series: 'kms_gateway_keyring_ready{instance="a"}', values: "1x30"}
      - {series: 'kms_gateway_keyring_locked{instance="a"}', values: "0x30"}
      - {series: 'kms_gateway_key_info{instance="a",key_id="x"}', values: "1x30"}
      - {series: 'kms_gateway_short_writes_total{instance="a"}', values: "0x30"}
    promql_expr_test:
      - expr: count(ALERTS)
        eval_time: 30m
        exp_samples: []

  - name: "WroteWithFewerSlots: ends with a run that began 3 minutes later, and stays ended through restarts and gaps"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a"}', values: "0x9 1x20 stale _x89 1x19 0x40"}
      - {series: 'kms_gateway_start_time_seconds{job="g",instance="a"}', values: "0x30 stale _x89 0x19 8400x40"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1"}'
        values: "60x13 780x5 stale"
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r2"}'
        values: "_x40 780x5 stale"
      - {series: 'kms_gateway_rewrap_due{job="g-rewrap",instance="r2"}', values: "_x40 1x5 stale"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 13m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 14m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 35m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 45m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 122m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 143m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 170m
        exp_samples: []

  - name: "WroteWithFewerSlots: a run that began before the latest write does not count"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a"}', values: "0x9 1x2 2x30"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1"}'
        values: "_x15 720x9 1200x9"
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 24m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 25m
        exp_samples: []

  - name: "WroteWithFewerSlots: a new write after a run, even with the same count after a restart"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a"}', values: "0x9 1x40"}
      - {series: 'kms_gateway_start_time_seconds{job="g",instance="a"}', values: "0x29 1790x20"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1"}'
        values: "_x15 840x24 2100x9"
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 29m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 39m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 40m
        exp_samples: []

  - name: "WroteWithFewerSlots: a run mends the writes of a node that is gone"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a"}', values: "0x9 1 stale"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1"}'
        values: "_x30 1500x9"
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 29m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: "WroteWithFewerSlots: only the cluster's own rewrapper counts"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a",cluster="x"}', values: "0x9 1x30"}
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a",cluster="y"}', values: "0x9 1x30"}
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a"}', values: "0x9 1x30"}
      - {series: 'kms_gateway_short_writes_total{job="h",instance="a",cluster="x"}', values: "0x9 1x30"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1",cluster="x"}'
        values: "_x20 900x20"
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 19m
        exp_samples: [{value: 4}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 21m
        exp_samples: [{value: 3}]
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing", cluster="x", job="g"})
        eval_time: 21m
        exp_samples: []

  - name: "WroteWithFewerSlots: a rewrapper with no cluster label mends no cluster that has one"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a",cluster="x"}', values: "0x9 1x30"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1"}'
        values: "_x20 900x20"
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{value: 1}]

  - name: "WroteWithFewerSlots: a restart in another cluster is no new write"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_short_writes_total{job="g",instance="a",cluster="x"}', values: "0x9 1x30"}
      - {series: 'kms_gateway_start_time_seconds{job="g",instance="a",cluster="y"}', values: "0x29 1800x9"}
      - series: 'kms_gateway_rewrap_last_complete_start_timestamp_seconds{job="g-rewrap",instance="r1",cluster="x"}'
        values: "_x20 900x20"
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayWroteWithFewerSlots", alertstate="firing"})
        eval_time: 32m
        exp_samples: []

  - name: "ClusterNotConverged: across a change of leader, while pending and while firing"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_cluster_converged{job="g-rewrap",instance="r1"}', values: "1x4 0x4 stale _x16 0x2 1x5"}
      - {series: 'kms_gateway_cluster_converged{job="g-rewrap",instance="r2"}', values: "_x13 0x8 stale"}
      - {series: 'kms_gateway_cluster_converged{job="g-rewrap",instance="r1",cluster="other"}', values: "1x40"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayClusterNotConverged", alertstate="firing"})
        eval_time: 19m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayClusterNotConverged", alertstate="firing"})
        eval_time: 20m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayClusterNotConverged", alertstate="firing"})
        eval_time: 24m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayClusterNotConverged", alertstate="firing"})
        eval_time: 28m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayClusterNotConverged", alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: "RewrapOverdue: across a change of leader, until a run completes"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_rewrap_due{job="g-rewrap",instance="r1"}', values: "0x4 1x54 stale _x74 1x4 0x9"}
      - {series: 'kms_gateway_rewrap_due{job="g-rewrap",instance="r2"}', values: "_x66 1x63 stale"}
      - {series: 'kms_gateway_rewrap_due{job="g-rewrap",instance="r1",cluster="other"}', values: "0x150"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayRewrapOverdue", alertstate="firing"})
        eval_time: 124m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayRewrapOverdue", alertstate="firing"})
        eval_time: 125m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayRewrapOverdue", alertstate="firing"})
        eval_time: 132m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayRewrapOverdue", alertstate="firing"})
        eval_time: 139m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayRewrapOverdue", alertstate="firing"})
        eval_time: 140m
        exp_samples: []

  - name: "NoRewrapLeader: none leads, then none answers, but not a handover"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_rewrap_leader{job="kms-gateway-rewrap",instance="r1"}', values: "1x4 0x1 1x2 0x9 stale"}
      - {series: 'up{job="kms-gateway-rewrap",instance="r1"}', values: "1x19 0x20"}
      - {series: 'kms_gateway_rewrap_leader{job="kms-gateway-rewrap",instance="r2"}', values: "_x30 1x9"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayNoRewrapLeader", alertstate="firing"})
        eval_time: 24m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayNoRewrapLeader", alertstate="firing"})
        eval_time: 25m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayNoRewrapLeader", alertstate="firing"})
        eval_time: 30m
        exp_samples: []

  - name: "TokenEnding: quiet for a renewal that is seen late, and fires until the token is replaced"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_token_ending{job="g",instance="a"}', values: "0 1 0 0 1x5 0x5"}
    promql_expr_test:
      - expr: count(count_over_time(ALERTS{alertname="KMSGatewayTokenEnding", alertstate="firing"}[5m]))
        eval_time: 4m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayTokenEnding", alertstate="firing"})
        eval_time: 6m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayTokenEnding", alertstate="firing"})
        eval_time: 11m
        exp_samples: []

  - name: "CredentialsNotRenewed: an expiry that only wavers, until it is renewed"
    interval: 1m
    input_series:
      - series: 'kms_gateway_credential_expiry_timestamp_seconds{job="g",instance="a"}'
        values: "1800x20 1801x14 5400x9"
      - {series: 'kms_gateway_probes_total{job="g",instance="a"}', values: "0+2x70"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayCredentialsNotRenewed", alertstate="firing"})
        eval_time: 28m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayCredentialsNotRenewed", alertstate="firing"})
        eval_time: 30m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayCredentialsNotRenewed", alertstate="firing"})
        eval_time: 35m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayCredentialsNotRenewed", alertstate="firing"})
        eval_time: 36m
        exp_samples: []

  - name: "CredentialsNotRenewed: quiet for lives of a minute, 15 minutes and an hour that are renewed"
    interval: 1m
    input_series:
      - series: 'kms_gateway_credential_expiry_timestamp_seconds{job="g",instance="a",location="1m"}'
        values: "45+60x70"
      - series: 'kms_gateway_credential_expiry_timestamp_seconds{job="g",instance="a",location="15m"}'
        values: "900x11 1560x11 2220x10 2880x10 3540x10 4200x10"
      - series: 'kms_gateway_credential_expiry_timestamp_seconds{job="g",instance="a",location="1h"}'
        values: "3600x56 6960x14"
      - {series: 'kms_gateway_probes_total{job="g",instance="a"}', values: "0+2x70"}
    promql_expr_test:
      - expr: count(count_over_time(ALERTS{alertname="KMSGatewayCredentialsNotRenewed"}[2h]))
        eval_time: 65m
        exp_samples: []

  - name: "CredentialsNotRenewed: quiet while rare probes have given no occasion to renew"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_credential_expiry_timestamp_seconds{job="g",instance="a"}', values: "1800x40"}
      - {series: 'kms_gateway_probes_total{job="g",instance="a"}', values: "1x40"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayCredentialsNotRenewed", alertstate="firing"})
        eval_time: 35m
        exp_samples: []

  - name: "DataStranded: holds through a restart, and is not raised by another kind"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_alarm{instance="a",kind="stranded"}', values: "0 0 1 stale 1 0"}
      - {series: 'kms_gateway_alarm{instance="a",kind="config_refused"}', values: "1x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayDataStranded"})
        eval_time: 1m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayDataStranded"})
        eval_time: 3m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayDataStranded"})
        eval_time: 5m
        exp_samples: []

  - name: "RetiredKeyNeeded: holds through a restart, and is not raised by another kind"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_alarm{instance="a",kind="retired_key_needed"}', values: "0 0 1 stale 1 0"}
      - {series: 'kms_gateway_alarm{instance="a",kind="config_refused"}', values: "1x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayRetiredKeyNeeded"})
        eval_time: 1m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayRetiredKeyNeeded"})
        eval_time: 3m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayRetiredKeyNeeded"})
        eval_time: 5m
        exp_samples: []

  - name: "KEKRescued: holds through a restart, and is not raised by another kind"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_alarm{instance="a",kind="rescued"}', values: "0 0 1 stale 1 0"}
      - {series: 'kms_gateway_alarm{instance="a",kind="config_refused"}', values: "1x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKEKRescued"})
        eval_time: 1m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKEKRescued"})
        eval_time: 3m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayKEKRescued"})
        eval_time: 5m
        exp_samples: []

  - name: "KeyHoldersChanged: a key joins on one node, leaves, and joins again"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_key_holder_info{job="g",instance="a",key="k"}', values: "1x150"}
      - {series: 'kms_gateway_key_holder_info{job="g",instance="b",key="k"}', values: "1x150"}
      - {series: 'kms_gateway_key_holder_info{job="g",instance="b",key="escrow"}', values: "_x5 1x64 stale _x69 1x10"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 4m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged", key="escrow"})
        eval_time: 5m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 68m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 71m
        exp_samples: [{value: 1}]
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 135m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 141m
        exp_samples: [{value: 1}]

  - name: "KeyHoldersChanged: a key is swapped while the only node is down"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_key_holder_info{job="g",instance="a",key="old"}', values: "1x4 stale"}
      - {series: 'kms_gateway_key_holder_info{job="g",instance="a",key="new"}', values: "_x90 1x5"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 60m
        exp_samples: []
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 91m
        exp_samples: [{value: 2}]

  - name: "KeyHoldersChanged: quiet for a restart, a new node and a new cluster"
    interval: 1m
    input_series:
      - {series: 'kms_gateway_key_holder_info{job="g",instance="a",key="k"}', values: "1x4 stale _x10 1x10 stale"}
      - {series: 'kms_gateway_key_holder_info{job="g",instance="b",key="k"}', values: "_x20 1x20"}
      - {series: 'kms_gateway_key_holder_info{job="h",instance="c",key="other"}', values: "_x10 1x30"}
    promql_expr_test:
      - expr: count(ALERTS{alertname="KMSGatewayKeyHoldersChanged"})
        eval_time: 40m
        exp_samples: []
