# Put your own copy's address in front of each runbook_url.
groups:
  - name: fidfleet
    rules:
      - alert: FidfleetMonitorDown
        expr: up{job="fidfleet"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The monitor cannot be scraped.
          runbook_url: docs/runbook.md#fidfleetmonitordown
      - alert: FidfleetStoreDown
        expr: fidfleet_store_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store is not answering.
          runbook_url: docs/runbook.md#fidfleetstoredown
      - alert: FidfleetBrokerDown
        expr: fidfleet_broker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Redis is not answering.
          runbook_url: docs/runbook.md#fidfleetbrokerdown
      - alert: FidfleetNotDispatching
        expr: fidfleet_dispatch_age_seconds > 60 and on () sum(fidfleet_jobs_open) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Jobs are open and nothing dispatches them.
          runbook_url: docs/runbook.md#fidfleetnotdispatching
      - alert: FidfleetNoWorkers
        expr: fidfleet_shards_pending > 0 and fidfleet_workers == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A queue has work and no workers.
          runbook_url: docs/runbook.md#fidfleetnoworkers
      - alert: FidfleetWorkerSetAside
        expr: fidfleet_worker_set_aside == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The worker {{ $labels.worker }} is set aside ({{ $labels.cause }})."
          runbook_url: docs/runbook.md#fidfleetworkersetaside
      - alert: FidfleetBacklogOld
        expr: fidfleet_oldest_wait_seconds > 6 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has been open for over six hours.
          runbook_url: docs/runbook.md#fidfleetbacklogold
      - alert: FidfleetRetrying
        expr: increase(fidfleet_retries_total{kind!="lost"}[15m]) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Tasks keep being sent again.
          runbook_url: docs/runbook.md#fidfleetretrying
      - alert: FidfleetJobFailed
        expr: increase(fidfleet_job_failures_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job has failed.
          runbook_url: docs/runbook.md#fidfleetjobfailed
      - alert: FidfleetNightlyLate
        expr: fidfleet_nightly_success_age_seconds > 26 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A watch has had no good pass for over a day.
          runbook_url: docs/runbook.md#fidfleetnightlylate
