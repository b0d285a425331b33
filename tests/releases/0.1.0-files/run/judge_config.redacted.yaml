judge_config_version: paper_v1
model_name: wise
api_base: http://127.0.0.1:38451/v1
nproc: 4
retry: 3
timeout: 300.0
judge_max_tokens: 2048
