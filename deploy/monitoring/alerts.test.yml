# promtool test rules alerts.test.yml: each alert is quiet at first, and then fires.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fidfleet"}', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: FidfleetMonitorDown, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetMonitorDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, job: fidfleet}
            exp_annotations:
              summary: The monitor cannot be scraped.
              runbook_url: docs/runbook.md#fidfleetmonitordown
  - interval: 1m
    input_series:
      - {series: 'fidfleet_store_up', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: FidfleetStoreDown, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetStoreDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The store is not answering.
              runbook_url: docs/runbook.md#fidfleetstoredown
  - interval: 1m
    input_series:
      - {series: 'fidfleet_broker_up', values: 1x10 0x10}
    alert_rule_test:
      - {alertname: FidfleetBrokerDown, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetBrokerDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Redis is not answering.
              runbook_url: docs/runbook.md#fidfleetbrokerdown
  - interval: 1m
    input_series:
      - {series: 'fidfleet_dispatch_age_seconds', values: 900x20}
      - {series: 'fidfleet_jobs_open{queue="a"}', values: 0x10 1x10}
    alert_rule_test:
      - {alertname: FidfleetNotDispatching, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetNotDispatching
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Jobs are open and nothing dispatches them.
              runbook_url: docs/runbook.md#fidfleetnotdispatching
  - interval: 1m
    input_series:
      - {series: 'fidfleet_shards_pending{queue="a"}', values: 5x40}
      - {series: 'fidfleet_workers{queue="a"}', values: 1x20 0x20}
    alert_rule_test:
      - {alertname: FidfleetNoWorkers, eval_time: 20m, exp_alerts: []}
      - alertname: FidfleetNoWorkers
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, queue: a}
            exp_annotations:
              summary: A queue has work and no workers.
              runbook_url: docs/runbook.md#fidfleetnoworkers
  - interval: 1m
    input_series:
      - {series: 'fidfleet_worker_set_aside{worker="node-7", cause="store"}', values: _x10 1x10}
    alert_rule_test:
      - {alertname: FidfleetWorkerSetAside, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetWorkerSetAside
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, worker: node-7, cause: store}
            exp_annotations:
              summary: The worker node-7 is set aside (store).
              runbook_url: docs/runbook.md#fidfleetworkersetaside
  - interval: 1m
    input_series:
      - {series: 'fidfleet_oldest_wait_seconds{queue="a"}', values: 600x10 30000x10}
    alert_rule_test:
      - {alertname: FidfleetBacklogOld, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetBacklogOld
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, queue: a}
            exp_annotations:
              summary: A job has been open for over six hours.
              runbook_url: docs/runbook.md#fidfleetbacklogold
  - interval: 1m
    input_series:
      - {series: 'fidfleet_retries_total{kind="crashed"}', values: 0x20 0+3x20}
      - {series: 'fidfleet_retries_total{kind="lost"}', values: 0+9x41}
    alert_rule_test:
      - {alertname: FidfleetRetrying, eval_time: 20m, exp_alerts: []}
      - alertname: FidfleetRetrying
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, kind: crashed}
            exp_annotations:
              summary: Tasks keep being sent again.
              runbook_url: docs/runbook.md#fidfleetretrying
  - interval: 1m
    input_series:
      - {series: 'fidfleet_job_failures_total', values: 3x10 4x10}
    alert_rule_test:
      - {alertname: FidfleetJobFailed, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetJobFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A job has failed.
              runbook_url: docs/runbook.md#fidfleetjobfailed
  - interval: 1m
    input_series:
      - {series: 'fidfleet_nightly_success_age_seconds{watch="w"}', values: 80000x10 99000x10}
    alert_rule_test:
      - {alertname: FidfleetNightlyLate, eval_time: 10m, exp_alerts: []}
      - alertname: FidfleetNightlyLate
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, watch: w}
            exp_annotations:
              summary: A watch has had no good pass for over a day.
              runbook_url: docs/runbook.md#fidfleetnightlylate
