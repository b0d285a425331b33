# A hosted model, with the tools in this process. Its key is read from OPENAI_API_KEY.
format_version: 1
agent:
  max_total_tokens: 200000  # for each question; near the limit, the model must answer
services:
  models:
    orchestrator:
      name: openai/gpt-6-luna  # `ovl list providers` has the other prefixes, with their keys
      reasoning_effort: medium
