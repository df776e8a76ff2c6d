# Prometheus rules for kms-gateway. docs/troubleshooting.md explains each alert.
groups:
  - name: kms-gateway
    rules:
      # increase() misses a count made before a process is first scraped, and
      # that is when an API server asks for its one Encrypt.
      - record: kms_gateway:short_writes:rose
        expr: |
          (
            kms_gateway_short_writes_total > 0
            unless kms_gateway_short_writes_total == last_over_time(kms_gateway_short_writes_total[1h] offset 5m)
          )
          or (
            kms_gateway_short_writes_total > 0
            and on (cluster, job, instance) time() - kms_gateway_start_time_seconds < 300
          )
      - record: kms_gateway:slots_lost:rose
        expr: |
          (
            kms_gateway_slots_lost_total > 0
            unless kms_gateway_slots_lost_total == last_over_time(kms_gateway_slots_lost_total[1h] offset 5m)
          )
          or (
            kms_gateway_slots_lost_total > 0
            and on (cluster, job, instance) time() - kms_gateway_start_time_seconds < 300
          )

      # When the latest short write was first scraped. "rose" holds for 5 minutes, and a rewrap may
      # begin sooner, so this looks for a count or a process that the previous evaluation did not see.
      # It then keeps that time for as long as the alert could need it.
      - record: kms_gateway:short_writes:latest_timestamp_seconds
        expr: |
          (
            timestamp(kms_gateway_short_writes_total) and kms_gateway:short_writes:rose
            unless (
              kms_gateway_short_writes_total == last_over_time(kms_gateway:short_writes:previous[7d])
              unless on (cluster, job, instance) (
                max without (version) (kms_gateway_start_time_seconds)
                != last_over_time(kms_gateway:start_time_seconds:previous[7d])
              )
            )
          )
          or (
            last_over_time(kms_gateway:short_writes:latest_timestamp_seconds[7d])
            and (max_over_time(kms_gateway:short_writes:rose[7d]) or kms_gateway_short_writes_total > 0)
          )
      # These two must come after the rule above, which then reads their previous values.
      - record: kms_gateway:short_writes:previous
        expr: kms_gateway_short_writes_total > 0
      - record: kms_gateway:start_time_seconds:previous
        expr: |
          max without (version) (kms_gateway_start_time_seconds)
          and on (cluster, job, instance) kms_gateway_short_writes_total > 0

      # The holders of a keyring, over all nodes, that the latest evaluation with any did not see, or that
      # it saw and are gone. A keyring that does not report, or that reports for the first time, has none.
      - record: kms_gateway:key_holders:changed
        expr: |
          (
            group by (cluster, job, keyring, backend, type, key) (kms_gateway_key_holder_info)
            unless last_over_time(kms_gateway:key_holders:previous[7d]) == 1
            and on (cluster, job, keyring) last_over_time(kms_gateway:key_holders:previous[7d])
          )
          or (
            last_over_time(kms_gateway:key_holders:previous[7d]) == 1
            unless on (cluster, job, keyring, backend, type, key) kms_gateway_key_holder_info
            and on (cluster, job, keyring) kms_gateway_key_holder_info
          )
      # 1 for a holder, and 0 once for one that has gone. This must come after the rule above.
      - record: kms_gateway:key_holders:previous
        expr: |
          group by (cluster, job, keyring, backend, type, key) (kms_gateway_key_holder_info)
          or 0 * kms_gateway:key_holders:changed

      # last_over_time carries a state across the gaps of a crash loop.
      - alert: KMSGatewayNoUsableBackend
        expr: max without (backend, location) (last_over_time(kms_gateway_backend_up[5m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No backend of keyring {{ $labels.keyring }} on {{ $labels.instance }} passes its probe."
          runbook: docs/troubleshooting.md#kmsgatewaynousablebackend

      - alert: KMSGatewayBackendDown
        expr: kms_gateway_backend_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Backend {{ $labels.backend }} of keyring {{ $labels.keyring }} on {{ $labels.instance }} fails its probe."
          runbook: docs/troubleshooting.md#kmsgatewaybackenddown

      - alert: KMSGatewayKeyringLocked
        expr: last_over_time(kms_gateway_keyring_locked[10m]) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A denial or an unusable key has locked keyring {{ $labels.keyring }} on {{ $labels.instance }}."
          runbook: docs/troubleshooting.md#kmsgatewaykeyringlocked

      - alert: KMSGatewayNotReady
        expr: kms_gateway_keyring_ready == 0 unless kms_gateway_keyring_locked == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The keyring {{ $labels.keyring }} on {{ $labels.instance }} cannot serve."
          runbook: docs/troubleshooting.md#kmsgatewaynotready

      - alert: KMSGatewayFewerSlots
        expr: kms_gateway_key_slots > 0 and kms_gateway_key_slots < kms_gateway_key_slots_wanted
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The KEK of keyring {{ $labels.keyring }} on {{ $labels.instance }} lacks a slot."
          runbook: docs/troubleshooting.md#kmsgatewayfewerslots

      # The harm is in etcd and outlives the outage and the process, so these two last a week.
      # A complete rewrap that began after the write ends the first. Under KMS v2 the API server goes on
      # writing under the short seed, but no rewrap begins until each has taken the full KEK's key_id.
      # The rewrapper of the job NAME is the job NAME-rewrap with the same cluster label, or none.
      - alert: KMSGatewayWroteWithFewerSlots
        expr: |
          max_over_time(kms_gateway:short_writes:rose[7d])
          unless (
            kms_gateway:short_writes:latest_timestamp_seconds
            < on (cluster, job) group_left ()
            label_replace(
              max by (cluster, job) (
                max_over_time(kms_gateway_rewrap_last_complete_start_timestamp_seconds{job=~".+-rewrap"}[8d])
              ),
              "job", "$1", "job", "(.+)-rewrap"
            )
          )
        labels: {severity: warning}
        annotations:
          summary: "The keyring {{ $labels.keyring }} on {{ $labels.instance }} wrote data that lacks a slot. Rewrap it."
          runbook: docs/troubleshooting.md#kmsgatewaywrotewithfewerslots

      - alert: KMSGatewaySlotLost
        expr: max_over_time(kms_gateway:slots_lost:rose[7d])
        labels: {severity: critical}
        annotations:
          summary: "Backend {{ $labels.backend }} of keyring {{ $labels.keyring }} on {{ $labels.instance }} no longer opens what it wrapped."
          runbook: docs/troubleshooting.md#kmsgatewayslotlost

      - alert: KMSGatewayUnreadableData
        expr: kms_gateway_unreadable_keys > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Data under {{ $value }} key(s) does not open in keyring {{ $labels.keyring }} on {{ $labels.instance }}."
          runbook: docs/troubleshooting.md#kmsgatewayunreadabledata

      - alert: KMSGatewayDataStranded
        expr: last_over_time(kms_gateway_alarm{kind="stranded"}[5m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "Keyring {{ $labels.keyring }} on {{ $labels.instance }} has no backend for known data."
          runbook: docs/troubleshooting.md#kmsgatewaydatastranded

      - alert: KMSGatewayRetiredKeyNeeded
        expr: last_over_time(kms_gateway_alarm{kind="retired_key_needed"}[5m]) == 1
        labels: {severity: warning}
        annotations:
          summary: "Data needs a retired key of keyring {{ $labels.keyring }} on {{ $labels.instance }}."
          runbook: docs/troubleshooting.md#kmsgatewayretiredkeyneeded

      - alert: KMSGatewayKEKRescued
        expr: last_over_time(kms_gateway_alarm{kind="rescued"}[5m]) == 1
        labels: {severity: critical}
        annotations:
          summary: "Only {{ $labels.instance }} still opens some data of keyring {{ $labels.keyring }}. Rewrap."
          runbook: docs/troubleshooting.md#kmsgatewaykekrescued

      - alert: KMSGatewayKeyHoldersChanged
        expr: max_over_time(kms_gateway:key_holders:changed[1h])
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.type }} key {{ $labels.key }} has joined or left keyring {{ $labels.keyring }}."
          runbook: docs/troubleshooting.md#kmsgatewaykeyholderschanged

      - alert: KMSGatewayDirectoryUnusable
        expr: kms_gateway_directory_usable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The keyring {{ $labels.keyring }} on {{ $labels.instance }} cannot use its {{ $labels.directory }}."
          runbook: docs/troubleshooting.md#kmsgatewaydirectoryunusable

      # Half gone and still falling, whatever outageLease is.
      - alert: KMSGatewayLeaseRunningOut
        expr: |
          kms_gateway_lease_remaining_seconds <= 0
          or (
            kms_gateway_lease_remaining_seconds < max_over_time(kms_gateway_lease_remaining_seconds[2d]) / 2
            and delta(kms_gateway_lease_remaining_seconds[5m]) < -200
          )
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Less than half is left of the lease of keyring {{ $labels.keyring }} on {{ $labels.instance }}."
          runbook: docs/troubleshooting.md#kmsgatewayleaserunningout

      - alert: KMSGatewayKeyIDsDisagree
        expr: count by (cluster, job, keyring) (group by (cluster, job, keyring, key_id) (kms_gateway_key_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes disagree on the key_id of keyring {{ $labels.keyring }}."
          runbook: docs/troubleshooting.md#kmsgatewaykeyidsdisagree

      - alert: KMSGatewayTurnOverdue
        expr: time() - kms_gateway_next_turn_timestamp_seconds > 3600
        labels: {severity: warning}
        annotations:
          summary: "Keyring {{ $labels.keyring }} on {{ $labels.instance }} should have had a new KEK an hour ago."
          runbook: docs/troubleshooting.md#kmsgatewayturnoverdue

      - alert: KMSGatewayTurnNotFollowed
        expr: |
          group by (cluster, keyring) (changes(kms_gateway_next_turn_timestamp_seconds[7d]) > 0)
          unless on (cluster) kms_gateway_rewrap_due == 0
        for: 3h
        labels: {severity: warning}
        annotations:
          summary: "Keyring {{ $labels.keyring }} has turned, and no rewrapper has moved the data. Rewrap."
          runbook: docs/troubleshooting.md#kmsgatewayturnnotfollowed

      - alert: KMSGatewayRestarting
        expr: changes((max without (version) (kms_gateway_start_time_seconds))[30m:15s]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The gateway on {{ $labels.instance }} restarted 3 times or more in 30 minutes."
          runbook: docs/troubleshooting.md#kmsgatewayrestarting

      # OTLP has no "up", so this also looks for series that have vanished, while
      # fewer gateways report than usual. Usual is the number reached for one of the
      # last 4 hours, so a spare node that runs during a roll does not raise it.
      - alert: KMSGatewayGone
        expr: |
          (
            group without (version) (last_over_time(kms_gateway_start_time_seconds[3h]))
            unless group without (version) (kms_gateway_start_time_seconds)
            unless on (cluster, job) (
              count by (cluster, job) (group without (version) (kms_gateway_start_time_seconds))
              >= quantile_over_time(
                0.75, (count by (cluster, job) (group without (version) (kms_gateway_start_time_seconds)))[4h:1m]
              )
            )
          )
          or up{job="kms-gateway"} == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "The gateway on {{ $labels.instance }} does not report."
          runbook: docs/troubleshooting.md#kmsgatewaygone

      - alert: KMSGatewayAbsent
        expr: absent(kms_gateway_start_time_seconds)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No gateway reports at all."
          runbook: docs/troubleshooting.md#kmsgatewayabsent

      - alert: KMSGatewayReloadRefused
        expr: kms_gateway_last_reload_refused == 1
        labels: {severity: warning}
        annotations:
          summary: "The gateway on {{ $labels.instance }} refused a new configuration."
          runbook: docs/troubleshooting.md#kmsgatewayreloadrefused

      # The gateway renews in the last 5 minutes, at a probe or a call, so an earlier alert would fire
      # for healthy credentials. Short-lived ones that renew have a later expiry than 10 minutes ago.
      - alert: KMSGatewayCredentialsNotRenewed
        expr: |
          kms_gateway_credential_expiry_timestamp_seconds - time() < 120
          and (
            kms_gateway_credential_expiry_timestamp_seconds
            - kms_gateway_credential_expiry_timestamp_seconds offset 10m < 60
          )
          and on (cluster, job, instance, keyring, backend) increase(kms_gateway_probes_total[2m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The credentials of backend {{ $labels.backend }} on {{ $labels.instance }} are running out and are not renewed."
          runbook: docs/troubleshooting.md#kmsgatewaycredentialsnotrenewed

      - alert: KMSGatewayTokenEnding
        expr: kms_gateway_token_ending == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The Vault token of backend {{ $labels.backend }} on {{ $labels.instance }} is running out. Renew or replace it."
          runbook: docs/troubleshooting.md#kmsgatewaytokenending

      # Only the leading rewrapper has these series. The alerts drop its instance, and keep its last
      # word for 10 minutes, so that a change of leader neither ends them nor starts their delay anew.
      - alert: KMSGatewayClusterNotConverged
        expr: |
          (
            max by (cluster, job) (kms_gateway_cluster_converged)
            or max by (cluster, job) (last_over_time(kms_gateway_cluster_converged[10m]))
          ) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cluster has not been converged for 15 minutes. Run kms-gatewayctl cluster status."
          runbook: docs/troubleshooting.md#kmsgatewayclusternotconverged

      - alert: KMSGatewayRewrapOverdue
        expr: |
          (
            min by (cluster, job) (kms_gateway_rewrap_due)
            or min by (cluster, job) (last_over_time(kms_gateway_rewrap_due[10m]))
          ) == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: "A rewrap has been due for 2 hours and has not completed. Run kms-gatewayctl cluster status."
          runbook: docs/troubleshooting.md#kmsgatewayrewrapoverdue

      - alert: KMSGatewayNoRewrapLeader
        expr: |
          (
            max by (cluster, job) (kms_gateway_rewrap_leader)
            or 0 * group by (cluster, job) (up{job=~".*kms-gateway.*-rewrap"})
          ) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A rewrapper is installed, but none leads. Nothing watches or rewraps the cluster."
          runbook: docs/troubleshooting.md#kmsgatewaynorewrapleader
