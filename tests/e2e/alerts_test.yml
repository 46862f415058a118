# For `promtool test rules`: each alert fires for one replica, and not for another.
rule_files: [../../deploy/monitoring/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="kdtree",instance="sick"}', values: 0x60}
      - {series: 'up{job="kdtree",instance="well"}', values: 1x60}
      - {series: 'kdtree_ready{job="kdtree",instance="sick"}', values: 0x60}
      - {series: 'kdtree_ready{job="kdtree",instance="well"}', values: 0x20 1x39}
      - {series: 'process_start_time_seconds{job="kdtree",instance="sick"}', values: 1x9 2x9 3x9 4x30}
      - {series: 'process_start_time_seconds{job="kdtree",instance="well"}', values: 1x9 2x50}
      - {series: 'kdtree_requests_total{job="kdtree",instance="sick",status="OK"}', values: 0+100x60}
      - {series: 'kdtree_requests_total{job="kdtree",instance="well",status="OK"}', values: 0+100x60}
      - {series: 'kdtree_requests_total{job="kdtree",instance="sick",status="RESOURCE_EXHAUSTED"}', values: 0+10x60}
      - {series: 'kdtree_requests_total{job="kdtree",instance="well",status="RESOURCE_EXHAUSTED"}', values: 0+1x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="kdtree",instance="sick",le="20"}', values: 0+80x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="kdtree",instance="sick",le="40"}', values: 0+100x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="kdtree",instance="sick",le="+Inf"}', values: 0+100x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="kdtree",instance="well",le="20"}', values: 0+99x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="kdtree",instance="well",le="40"}', values: 0+100x60}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="kdtree",instance="well",le="+Inf"}', values: 0+100x60}
      - {series: 'vllm:num_preemptions_total{job="kdtree",instance="sick"}', values: 0+30x60}
      - {series: 'vllm:num_preemptions_total{job="kdtree",instance="well"}', values: 0+1x60}
      - {series: 'vllm:spec_decode_num_drafts_total{job="kdtree",instance="sick"}', values: 0+600x60}
      - {series: 'vllm:spec_decode_num_drafts_total{job="kdtree",instance="well"}', values: 0+600x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="kdtree",instance="sick"}', values: 0+6x60}
      - {series: 'vllm:spec_decode_num_accepted_tokens_total{job="kdtree",instance="well"}', values: 0+900x60}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples: [{labels: '{instance="sick"}', value: 7}]
