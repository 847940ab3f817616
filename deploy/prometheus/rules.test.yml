rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: one violation fires, and a quiet host does not
    interval: 1m
    input_series:
      - { series: 'logitgate_violations_total{host="answer"}', values: 0x5 1x20 }
      - { series: 'logitgate_violations_total{host="quiet"}', values: 0x25 }
    alert_rule_test:
      - { eval_time: 4m, alertname: GateViolation }
      - eval_time: 7m
        alertname: GateViolation
        exp_alerts:
          - exp_labels: { severity: critical, host: answer }
            exp_annotations: { summary: The backstop stopped a response on answer. }
      - { eval_time: 20m, alertname: GateViolation }

  - name: a tenth of edits failing fires, and a hundredth does not
    interval: 1m
    input_series:
      - { series: 'logitgate_edit_failures_total{host="bad",code="old_missing"}', values: 0+10x20 }
      - { series: 'logitgate_requests_total{host="bad",decision="replace"}', values: 0+100x20 }
      - { series: 'logitgate_edit_failures_total{host="good",code="old_missing"}', values: 0+1x20 }
      - { series: 'logitgate_requests_total{host="good",decision="replace"}', values: 0+100x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: EditFailures
        exp_alerts:
          - exp_labels: { severity: warning, host: bad }
            exp_annotations: { summary: More than 5% of edits fail on bad. }

  - name: a nearly full queue and steady refusals fire, and half a queue does not
    interval: 1m
    input_series:
      - { series: 'logitgate_in_flight{host="full"}', values: 500x10 }
      - { series: 'logitgate_capacity{host="full"}', values: 512x10 }
      - { series: 'logitgate_in_flight{host="half"}', values: 256x10 }
      - { series: 'logitgate_capacity{host="half"}', values: 512x10 }
      - { series: 'logitgate_requests_total{host="bursty",outcome="overloaded"}', values: 0+5x10 }
    alert_rule_test:
      - { eval_time: 3m, alertname: Saturated }
      - eval_time: 8m
        alertname: Saturated
        exp_alerts:
          - exp_labels: { severity: warning, host: full }
            exp_annotations: { summary: The queue of full is full or nearly so. }
          - exp_labels: { severity: warning, host: bursty }
            exp_annotations: { summary: The queue of bursty is full or nearly so. }

  - name: a dead engine and a failed scrape fire, and a healthy server does not
    interval: 1m
    input_series:
      - { series: 'up{job="logitgate",instance="gone"}', values: 1x3 0x5 }
      - { series: 'up{job="logitgate",instance="dead"}', values: 1x8 }
      - { series: 'logitgate_engine_up{job="logitgate",instance="dead",host="a"}', values: 1x3 0x5 }
      - { series: 'up{job="logitgate",instance="well"}', values: 1x8 }
      - { series: 'logitgate_ready{job="logitgate",instance="well"}', values: 1x8 }
    alert_rule_test:
      - { eval_time: 2m, alertname: EngineDown }
      - eval_time: 7m
        alertname: EngineDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: gone }
            exp_annotations: { summary: gone is down or not ready. }
          - exp_labels: { severity: critical, instance: dead }
            exp_annotations: { summary: dead is down or not ready. }

  - name: a log that cannot be written fires, and a moment's lock does not
    interval: 1m
    input_series:
      - { series: 'logitgate_log_up{instance="full"}', values: 1x3 0x5 }
      - { series: 'logitgate_log_up{instance="busy"}', values: 1x6 0 1 }
    alert_rule_test:
      - eval_time: 7m
        alertname: LogUnavailable
        exp_alerts:
          - exp_labels: { severity: critical, instance: full }
            exp_annotations: { summary: "full cannot write its audit log, so it serves nothing." }

  - name: a wrong config and a change that waits fire, and one that was mended does not
    interval: 1m
    input_series:
      - { series: 'logitgate_config_up{instance="wrong"}', values: 1x3 0x40 }
      - { series: 'logitgate_config_up{instance="mended"}', values: 1x3 0 1x40 }
      - { series: 'logitgate_restart_needed{instance="waits"}', values: 1x40 }
      - { series: 'logitgate_restart_needed{instance="restarted"}', values: 1x10 0x30 }
    alert_rule_test:
      - eval_time: 8m
        alertname: ConfigNotInForce
        exp_alerts:
          - exp_labels: { severity: warning, instance: wrong }
            exp_annotations: { summary: "wrong could not reload its config, and keeps the old policy." }
      - eval_time: 35m
        alertname: RestartNeeded
        exp_alerts:
          - exp_labels: { severity: warning, instance: waits }
            exp_annotations: { summary: A change to the config of waits waits for a restart. }

  - name: a judge that fails fires, and one that says no does not
    interval: 1m
    input_series:
      - { series: 'logitgate_verdicts_total{host="a",name="rule",reason="failed:missing:levle"}', values: 0+5x20 }
      - { series: 'logitgate_verdicts_total{host="b",name="rule",reason="false"}', values: 0+5x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: JudgeFailing
        exp_alerts:
          - exp_labels: { severity: warning, host: a, name: rule }
            exp_annotations: { summary: "On a, rule cannot judge, and so denies." }

  - name: a guard that mostly fails fires, and one that denies, fails rarely or is in shadow does not
    interval: 1m
    input_series:
      - { series: 'logitgate_verdicts_total{host="down",judge="guard",name="g",mode="enforce",reason="failed:timeout"}', values: 0+9x9 }
      - { series: 'logitgate_verdicts_total{host="down",judge="guard",name="g",mode="enforce",reason=""}', values: 0+1x9 }
      - { series: 'logitgate_verdicts_total{host="up",judge="guard",name="g",mode="enforce",reason="failed:timeout"}', values: 0+1x9 }
      - { series: 'logitgate_verdicts_total{host="up",judge="guard",name="g",mode="enforce",reason="hate"}', values: 0+9x9 }
      - { series: 'logitgate_verdicts_total{host="trial",judge="guard",name="g",mode="shadow",reason="failed:error"}', values: 0+9x9 }
    alert_rule_test:
      - { eval_time: 2m, alertname: GuardDown }
      - eval_time: 5m
        alertname: GuardDown
        exp_alerts:
          - exp_labels: { severity: critical, host: down, name: g }
            exp_annotations: { summary: "On down, the guard g gives no verdict for most texts, which denies them." }

  - name: a rise in masks of answers fires, and a steady rate, a few masks or masks of prompts do not
    interval: 1m
    input_series:
      - { series: 'logitgate_masks_total{host="rising",name="card",target="answer"}', values: 0+1x1500 1520+20x30 }
      - { series: 'logitgate_masks_total{host="first",name="card",target="answer"}', values: _x1501 1+20x30 }
      - { series: 'logitgate_masks_total{host="steady",name="card",target="answer"}', values: 0+20x1530 }
      - { series: 'logitgate_masks_total{host="few",name="card",target="answer"}', values: 0x1500 1+1x30 }
      - { series: 'logitgate_masks_total{host="prompts",name="card",target="user"}', values: 0x1500 20+20x30 }
    alert_rule_test:
      - { eval_time: 1500m, alertname: AnswerMasksRising }
      - eval_time: 1520m
        alertname: AnswerMasksRising
        exp_alerts:
          - exp_labels: { severity: warning, host: rising, name: card }
            exp_annotations: { summary: Answers on rising match card over five times as often as usual. }
          - exp_labels: { severity: warning, host: first, name: card }
            exp_annotations: { summary: Answers on first match card over five times as often as usual. }

  - name: retries that often run out fire, and those that mostly help or are rare do not
    interval: 1m
    input_series:
      - { series: 'logitgate_tool_retries_total{host="looping",result="retried"}', values: 0+10x40 }
      - { series: 'logitgate_tool_retries_total{host="looping",result="exhausted"}', values: 0+5x40 }
      - { series: 'logitgate_tool_retries_total{host="helped",result="retried"}', values: 0+10x40 }
      - { series: 'logitgate_tool_retries_total{host="helped",result="exhausted"}', values: 0+1x40 }
      - { series: 'logitgate_tool_retries_total{host="rare",result="no_tokens"}', values: 0+0.2x40 }
    alert_rule_test:
      - eval_time: 35m
        alertname: RetriesFailing
        exp_alerts:
          - exp_labels: { severity: warning, host: looping }
            exp_annotations: { summary: "On looping, more than 25% of denied tool calls end their reply despite max_tool_retries." }

  - name: many calls that a limit denies fire, and a few or approved ones do not
    interval: 1m
    input_series:
      - { series: 'logitgate_limits_exceeded_total{host="a",tool="refund",result="denied"}', values: 0+5x20 }
      - { series: 'logitgate_limits_exceeded_total{host="a",tool="mail",result="denied"}', values: 0x9 3x10 }
      - { series: 'logitgate_limits_exceeded_total{host="a",tool="mail",result="approved"}', values: 0+5x20 }
    alert_rule_test:
      - eval_time: 15m
        alertname: LimitDenying
        exp_alerts:
          - exp_labels: { severity: warning, host: a, tool: refund }
            exp_annotations: { summary: "On a, limits denied more than 10 calls of refund in 15 minutes." }

  - name: an approval that nobody decides fires, and one that another replica decides late does not
    interval: 1m
    input_series:
      - { series: 'logitgate_approvals_total{host="ignored",event="timeout"}', values: 0x4 1x60 }
      - { series: 'logitgate_approvals_total{host="ignored",event="approved"}', values: 0x64 }
      - { series: 'logitgate_approvals_total{host="late",event="timeout",instance="one"}', values: 0x4 1x60 }
      - { series: 'logitgate_approvals_total{host="late",event="rejected",instance="two"}', values: 0x9 1x55 }
    alert_rule_test:
      - { eval_time: 15m, alertname: ApprovalsUnanswered }
      - eval_time: 25m
        alertname: ApprovalsUnanswered
        exp_alerts:
          - exp_labels: { severity: warning, host: ignored }
            exp_annotations: { summary: "Replies on ignored stop waiting for approvals, and nobody has decided one in 30 minutes." }

  - name: one call past max_pending and one failed webhook fire, and ordinary approvals do not
    interval: 1m
    input_series:
      - { series: 'logitgate_approvals_total{host="full",event="max_pending"}', values: 0x4 1x30 }
      - { series: 'logitgate_approvals_total{host="busy",event="requested"}', values: 0+9x34 }
      - { series: 'logitgate_approval_webhooks_total{host="broken",result="failed"}', values: 0x4 1x30 }
      - { series: 'logitgate_approval_webhooks_total{host="busy",result="delivered"}', values: 0+9x34 }
    alert_rule_test:
      - eval_time: 7m
        alertname: TooManyPendingApprovals
        exp_alerts:
          - exp_labels: { severity: warning, host: full }
            exp_annotations: { summary: "A caller of full has reached max_pending, so its calls are denied and nobody is asked." }
      - eval_time: 7m
        alertname: ApprovalWebhookFailing
        exp_alerts:
          - exp_labels: { severity: warning, host: broken }
            exp_annotations: { summary: An approval on broken was not delivered to webhook_url. }
      - { eval_time: 30m, alertname: TooManyPendingApprovals }
      - { eval_time: 30m, alertname: ApprovalWebhookFailing }
