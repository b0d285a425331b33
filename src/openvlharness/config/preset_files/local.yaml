# Everything in one process, with no key and no server.
format_version: 1
agent:
  max_iterations: 15
# With no list of tools, all the installed ones that stay on this machine are on. To choose:
# capabilities:
#   tools: {grounding: {}, ocr: {}, zoom: {}, text_search: {}, web_visit: {}}
services:
  models:
    orchestrator:
      # name: Qwen/Qwen3-VL-4B-Instruct  # a Hub model or a directory (default: by hardware)
      device: auto  # or cpu, mps, cuda, cuda:1
