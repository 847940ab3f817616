groups:
  - name: logitgate
    rules:
      - alert: GateViolation
        expr: sum by (host) (increase(logitgate_violations_total[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: The backstop stopped a response on {{ $labels.host }}.

      - alert: EditFailures
        expr: >
          sum by (host) (rate(logitgate_edit_failures_total[10m]))
          / sum by (host) (rate(logitgate_requests_total{decision="replace"}[10m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: More than 5% of edits fail on {{ $labels.host }}.

      - alert: Saturated
        expr: >
          max by (host) (logitgate_in_flight / logitgate_capacity) > 0.9
          or sum by (host) (rate(logitgate_requests_total{outcome="overloaded"}[2m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The queue of {{ $labels.host }} is full or nearly so.

      - alert: LogUnavailable
        expr: min by (instance) (logitgate_log_up) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot write its audit log, so it serves nothing."

      # A frozen engine sets engine_up to 0. A server exits when its engine dies, which fails the scrape.
      - alert: EngineDown
        expr: >
          min by (instance) (up{job="logitgate"} or logitgate_engine_up) == 0
          or min by (instance) (logitgate_ready) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is down or not ready."

      - alert: ConfigNotInForce
        expr: min by (instance) (logitgate_config_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} could not reload its config, and keeps the old policy."

      - alert: RestartNeeded
        expr: max by (instance) (logitgate_restart_needed) == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: A change to the config of {{ $labels.instance }} waits for a restart.

      - alert: JudgeFailing
        expr: sum by (host, name) (rate(logitgate_verdicts_total{reason=~"failed.*"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: On {{ $labels.host }}, {{ $labels.name }} cannot judge, and so denies.

      # A guard is a remote service, and an outage denies every request of its host.
      - alert: GuardDown
        expr: >
          sum by (host, name) (rate(logitgate_verdicts_total{judge="guard",mode="enforce",reason=~"failed.*"}[2m]))
          / sum by (host, name) (rate(logitgate_verdicts_total{judge="guard",mode="enforce"}[2m])) > 0.5
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: On {{ $labels.host }}, the guard {{ $labels.name }} gives no verdict for most texts, which denies them.

      # It compares a host with itself, since the usual number of masks depends on its traffic.
      - alert: AnswerMasksRising
        expr: >
          sum by (host, name) (increase(logitgate_masks_total{target="answer"}[15m])) > 20
          unless sum by (host, name) (rate(logitgate_masks_total{target="answer"}[15m]))
          <= 5 * sum by (host, name) (rate(logitgate_masks_total{target="answer"}[1d] offset 1h))
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Answers on {{ $labels.host }} match {{ $labels.name }} over five times as often as usual.

      - alert: RetriesFailing
        expr: >
          sum by (host) (rate(logitgate_tool_retries_total{result!="retried"}[15m]))
          / sum by (host) (rate(logitgate_tool_retries_total[15m])) > 0.25
          and sum by (host) (increase(logitgate_tool_retries_total{result!="retried"}[15m])) > 10
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: On {{ $labels.host }}, more than 25% of denied tool calls end their reply despite max_tool_retries.

      - alert: LimitDenying
        expr: sum by (host, tool) (increase(logitgate_limits_exceeded_total{result="denied"}[15m])) > 10
        labels: { severity: warning }
        annotations:
          summary: On {{ $labels.host }}, limits denied more than 10 calls of {{ $labels.tool }} in 15 minutes.

      - alert: ApprovalsUnanswered
        expr: >
          sum by (host) (increase(logitgate_approvals_total{event="timeout"}[30m])) > 0
          unless sum by (host) (increase(logitgate_approvals_total{event=~"approved|rejected"}[30m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: Replies on {{ $labels.host }} stop waiting for approvals, and nobody has decided one in 30 minutes.

      - alert: TooManyPendingApprovals
        expr: sum by (host) (increase(logitgate_approvals_total{event="max_pending"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A caller of {{ $labels.host }} has reached max_pending, so its calls are denied and nobody is asked.

      - alert: ApprovalWebhookFailing
        expr: sum by (host) (increase(logitgate_approval_webhooks_total{result="failed"}[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: An approval on {{ $labels.host }} was not delivered to webhook_url.
