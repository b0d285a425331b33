agent:
  strategy: direct
memory: {}
capabilities: {}
services:
  tools: {}
  models:
    orchestrator:
      name: scripted
      base: http://127.0.0.1:38463
evaluation:
  data:
  - photos.csv
