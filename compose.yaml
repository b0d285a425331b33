# The web page on port 8131 and the chat endpoint on port 8121, beside Ollama:
#     OVL_SERVER_TOKEN=$(openssl rand -hex 24) docker compose up
name: openvlharness

x-ovl: &ovl
  build: .
  image: openvlharness
  environment:
    OVL_SERVER_TOKEN: ${OVL_SERVER_TOKEN:?set it to a secret that callers will send}
    OLLAMA_HOST: http://ollama:11434
  volumes:
    - home:/home/ovl
  depends_on:
    pull:
      condition: service_completed_successfully
  restart: unless-stopped

services:
  page:
    <<: *ovl
    command: ui --host 0.0.0.0 --port 8131 --no-browser --model ollama/${MODEL:-qwen3-vl:8b}
    ports:
      - 127.0.0.1:8131:8131
  api:
    <<: *ovl
    command: serve api --host 0.0.0.0 --port 8121 --model ollama/${MODEL:-qwen3-vl:8b}
    ports:
      - 127.0.0.1:8121:8121
  ollama:
    image: ollama/ollama
    environment:
      OLLAMA_CONTEXT_LENGTH: "32768"
    volumes:
      - ollama:/root/.ollama
    healthcheck:
      test: [CMD, ollama, list]
      interval: 5s
      retries: 12
    restart: unless-stopped
  pull:
    image: ollama/ollama
    command: pull ${MODEL:-qwen3-vl:8b}
    environment:
      OLLAMA_HOST: http://ollama:11434
    depends_on:
      ollama:
        condition: service_healthy

volumes:
  home:
  ollama:
