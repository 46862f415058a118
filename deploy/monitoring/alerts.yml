# Alert rules for kdtree-server, scraped as a job whose name contains "kdtree".
# The thresholds are a start: set those for latency to what your users need.
groups:
  - name: kdtree
    rules:
      - alert: KdtreeDown
        expr: up{job=~".*kdtree.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: /metrics does not answer. The last line of the log says why the server ended.

      - alert: KdtreeNotReady
        expr: kdtree_ready == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: The model has been loading for half an hour. The log shows its progress.

      - alert: KdtreeRestarting
        expr: changes(process_start_time_seconds{job=~".*kdtree.*"}[1h]) > 2
        labels: {severity: critical}
        annotations:
          summary: The server keeps restarting. Run --self-check if the log blames a rank.

      - alert: KdtreeRefusingRequests
        expr: >
          sum without (protocol, status) (rate(kdtree_requests_total{status="RESOURCE_EXHAUSTED"}[5m]))
          / sum without (protocol, status) (rate(kdtree_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests meet a full queue or another limit. Add a replica.

      - alert: KdtreeSlowFirstToken
        expr: histogram_quantile(0.95, rate(vllm:time_to_first_token_seconds_bucket{job=~".*kdtree.*"}[5m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One answer in 20 waits over 20 s for its first token. See the time in the queue.

      - alert: KdtreePreempting
        expr: rate(vllm:num_preemptions_total{job=~".*kdtree.*"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Answers keep losing their KV pages. Lower --max-num-seqs, or add a replica.

      - alert: KdtreeDraftsRejected
        expr: >
          rate(vllm:spec_decode_num_accepted_tokens_total{job=~".*kdtree.*"}[15m])
          / (rate(vllm:spec_decode_num_drafts_total[15m]) > 1) < 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Drafts are seldom accepted. Check that --draft-model was trained for this model.
