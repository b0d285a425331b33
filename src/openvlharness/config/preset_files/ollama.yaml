# A model on Ollama, with the tools in this process.
#   OLLAMA_CONTEXT_LENGTH=32768 ollama serve
#   ollama pull qwen3-vl:8b
format_version: 1
services:
  models:
    orchestrator:
      name: qwen3-vl:8b
      base: http://127.0.0.1:11434
      key: ""
      profile: {family: ollama}  # fits each request to the loaded model's context window
