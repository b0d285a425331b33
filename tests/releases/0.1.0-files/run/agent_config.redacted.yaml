agent:
  strategy: direct
memory: {}
capabilities: {}
services:
  tools: {}
  models:
    orchestrator:
      name: scripted
      base: http://127.0.0.1:40077
cache:
  mode: 'off'
evaluation:
  data:
  - files.csv
  scorer: judge
