# The SpatialClaw paper's setup with qwen3.6-35b-a3b.
# Generated from configs/spatialclaw_presets.yaml. To change it, work on a copy.
format_version: 1
agent:
  strategy: code
code:
  image_long_edge: 768
  roles:
    main:
      max_tokens: 131072
      temperature: 0.6
      enable_thinking: true
    planning:
      max_tokens: 131072
      temperature: 0.6
      enable_thinking: true
    vlm:
      max_tokens: 32768
      temperature: 0.6
      enable_thinking: true
    vlm_grounding:
      max_tokens: 16384
      temperature: 0.6
      enable_thinking: true
    general:
      max_tokens: 131072
      temperature: 0.6
      enable_thinking: true
capabilities:
  tools:
    grounding:
      backend: sam3_segment
    depth: {}
services:
  tools:
    sam3_segment:
      server_url: ${SAM3_SERVER_URL}
    depth_estimation:
      server_url: ${DEPTH_ESTIMATION_SERVER_URL}
    reconstruct:
      server_url: ${DEPTH_ESTIMATION_SERVER_URL}
  models:
    orchestrator:
      discovery:
        file: serve.json
        wait_seconds: 14400
      profile:
        max_images: 999
      name: qwen3.6-35b-a3b
evaluation:
  draw: shuffle
  num_proc: 8
