judge_config_version: paper_v1
nproc: 4
retry: 3
timeout: 300.0
judge_max_tokens: 2048
