# The source of the seven paper presets: each is `shared`, deep-merged with its own keys.
# After a change, run `python configs/generate.py`.
shared:
  agent_name: MainAgent
  agent_config_version: paper_v1
  agent:
    model_service: orchestrator
    strategy: tools
    max_iterations: 15
    max_context_length: 168000
    tool_choice: auto
    parallel_tool_calls: false
    paired_sampling_seed: false
    overview_pixels: null
    paper_prompts: true
  memory:
    modules:
      - {name: image}
      - {name: tool_context}
      - {name: url, webpage_env_update_limit: 20}
    emit_policy: always
    details: false
  capabilities:
    registries: [paper]
    tools:
      grounding: {backend: sam3_segment, tiling: never, conditions: false, editing: false}
      ocr: {backend: ocr, layout: false}
      depth: {backend: depth_estimation}
      camera_pose: {backend: camera_trajectory}
      zoom: {backend: zoom_in_image_by_bbox, enlarge: false, min_padding: 50}
      text_search: {backend: serper_text_search}
      image_search: {backend: serper_image_search}
      web_visit: {backend: serper_webpage_visit}
      coding: {generator: python_coding_agent, executor: python_executor_local, repair: false}
  services:
    client: {base_url: "${TOOL_SERVER_URL}", timeout_seconds: 600, retry: 8}
    server: {host: 127.0.0.1, port: 8101, registration: configured_only}
    tools:
      sam3_segment: {server_url: "${SAM3_SERVER_URL}", postprocessing: paper}
      ocr: {server_url: "${OCR_SERVER_URL}"}
      depth_estimation: {server_url: "${DEPTH_ESTIMATION_SERVER_URL}"}
      camera_trajectory: {server_url: "${DEPTH_ESTIMATION_SERVER_URL}"}
      zoom_in_image_by_bbox: {}
      serper_text_search: {model_service: auxiliary}
      serper_image_search: {model_service: auxiliary}
      serper_webpage_visit: {model_service: auxiliary}
      python_coding_agent: {model_service: orchestrator, context: fresh, generation: fixed}
      python_executor_local: {transport: local, timeout_seconds: 30}
    models:
      orchestrator:
        alias: null
        base: ${MODEL_BASE_URL}
        key: ${MODEL_API_KEY}
        timeout: 600
        retry: 8
      auxiliary:
        alias: qwen3-vl-8b-instruct
        base: ${AUXILIARY_MODEL_BASE_URL}
        key: ${AUXILIARY_MODEL_API_KEY}
        timeout: 600
        retry: 2

presets:
  qwen3_8b:
    services:
      models:
        orchestrator: &qwen
          alias: qwen3-vl-8b-instruct
          max_tokens: 12800
          temperature: 0.7
          top_p: 0.8
          top_k: 20
          repetition_penalty: 1.0
          presence_penalty: 1.5
          return_token_ids: false
  qwen3_32b:
    services:
      models:
        orchestrator: {<<: *qwen, alias: qwen3-vl-32b-instruct}
  gpt5:
    services:
      models:
        orchestrator: &gpt {alias: gpt-5-2025-08-07, max_tokens: 16000, reasoning_effort: medium}
  gpt6_luna:
    services:
      models:
        orchestrator: {<<: *gpt, alias: gpt-6-luna}
  gpt6_sol:
    services:
      models:
        orchestrator: {<<: *gpt, alias: gpt-6-sol}
  gpt6_astra:
    services:
      client: {timeout_seconds: 1800}
      models:
        orchestrator: {<<: *gpt, alias: gpt-6-astra, timeout: 1800}
  kimi_k3:
    agent: {max_context_length: 256000}
    services:
      models:
        orchestrator:
          alias: kimi-k3
          timeout: 1800
          max_tokens: 65536
          temperature: 0.6
          top_p: 0.95
