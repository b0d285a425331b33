# Every environment variable that the package reads, by topic. This is the source of
# docs/reference/environment.md, and tests/test_reference.py checks it against the code.

Solver:
  OVL_CONFIG: >-
    The configuration file or preset to use when there is no `--config`. From `.env`, it may set only
    models, local tools and the agent's behaviour.
  OVL_MODEL: The model, if neither `--model` nor the configuration names one.
  OVL_BASE_URL: The model's server, if neither `--base-url` nor the configuration names one.
  OVL_STRATEGY: The strategy, if neither `--strategy` nor `agent.strategy` is set.
  OVL_TOOLS: >-
    Comma-separated tools, or `none`, if neither `--tools` nor `capabilities.tools` is set. From `.env`,
    it may name no web tool or plug-in.
  OVL_CACHE: The result cache's mode (`on`, `off` or `replay`), if neither `--cache` nor `cache.mode` is set.
  OVL_DATA_DIR: Where chats and extractions are kept, in place of the account's data directory.
  OVL_CACHE_DIR: The result cache's directory, if `cache.folder` is not set.
  HARNESS_SEARCH_SAMPLE_INDEX: >-
    The sample number from which, with the task id, `agent.paired_sampling_seed` derives a seed
    (default: 0).

Model keys:
  MODEL_API_KEY: >-
    The API key for the agent's model on a server that you name, if its entry has no `key`. `empty` and
    `none` send no key. The proxy of `ovl serve model` demands it of callers.
  OPENAI_API_KEY: The key for `openai/NAME` models, and for a judge at api.openai.com that has none of its own.
  OPENAI_BASE_URL: The address of `openai/NAME` models, in place of OpenAI's. It counts only from the shell.
  OLLAMA_HOST: The address of `ollama/NAME` models, as for Ollama's own command. It counts only from the shell.
  ANTHROPIC_API_KEY: The key for `anthropic/NAME` models.
  GEMINI_API_KEY: The key for `gemini/NAME` models.
  OPENROUTER_API_KEY: The key for `openrouter/NAME` models.

Servers and workers:
  OVL_SERVER_TOKEN: >-
    The bearer token that `ovl serve api`, `router` and `worker` demand, and that router and worker
    clients send. A server never takes it from `.env`.
  SERVE_JSON: >-
    The list of model servers for the `spatialclaw_*` presets, `ovl compat spatialclaw` and the SLURM
    scripts. Naming the list here lets its servers receive the shell's `MODEL_API_KEY`.
  VLLM_API_KEY: vLLM's own key. If it is set, `ovl serve model` lists the server as it is, with no proxy.
  LLAMA_API_KEY: llama.cpp's own key, with the same effect as `VLLM_API_KEY`.
  SLURM_JOB_ID: Set by SLURM. `ovl serve model` records it in the server's entry in `serve.json`.
  OCR_MODEL_ID: >-
    The name that an OCR worker's model is served under, if `services.tools.ocr.model` is not set
    (default: `PaddlePaddle/PaddleOCR-VL-1.5`).

Paper presets:
  MODEL_BASE_URL: The server of the agent's model in the `*_paper` presets. Its key is `MODEL_API_KEY`.
  AUXILIARY_MODEL_BASE_URL: The server of Qwen3-VL-8B, which summarises search results and pages.
  AUXILIARY_MODEL_API_KEY: That server's key, or `empty`.
  TOOL_SERVER_URL: The router.
  SAM3_SERVER_URL: The SAM 3 worker, also in the `spatialclaw_*` presets.
  OCR_SERVER_URL: The OCR worker.
  DEPTH_ESTIMATION_SERVER_URL: >-
    The worker for depth and camera poses. The `spatialclaw_*` presets use it for reconstruction too.

Web tools:
  SERPER_API_KEY: The Serper key, for text search, image search and page visits.
  SERPER_API_KEY_FILE: A file that holds the Serper key, read if `SERPER_API_KEY` is not set.
  OVL_SEARXNG_URL: A SearXNG instance for text search. It needs `json` in its `search.formats`.
  OVL_IMAGE_FOLDER: The directory of images that `folder_search` searches.
  OVL_ALLOWED_HOSTS: >-
    Comma-separated hosts, as `name` or `name:port`, that all downloads may reach although their
    addresses are private.

Publishing images for image search:
  IMAGE_UPLOAD_PROVIDER: Where query images are published, `local`, `s3` or `gcs`. Its key is `publisher.provider`.
  IMAGE_UPLOAD_PUBLIC_BASE_URL: For `local`, the public URL of `ovl serve image-host` (`public_base_url`).
  IMAGE_UPLOAD_LOCAL_DIR: >-
    For `local`, the directory that `ovl serve image-host` serves (`folder`). The default is a temporary
    directory.
  AWS_S3_BUCKET_NAME: >-
    For `s3`, the bucket (`bucket`). It needs the `s3` extra, and takes the usual AWS credentials.
  AWS_S3_REGION: For `s3`, the region (`region`). The default is `us-east-1`.
  GCS_BUCKET_NAME: For `gcs`, the bucket (`bucket`). It needs the `gcs` extra.
  GOOGLE_APPLICATION_CREDENTIALS: For `gcs`, a service account's key file (`credentials_file`).
  GCS_PROJECT_ID: For `gcs`, the project (`project`).

Downloads and hardware:
  HF_TOKEN: The Hugging Face token, for gated models and datasets such as SAM 3 and gpqa.
  HF_TOKEN_PATH: A file that holds that token (default `HF_HOME/token`, which `hf auth login` writes).
  HF_HOME: The Hugging Face cache, where model weights are stored.
  HF_ENDPOINT: A mirror of the Hugging Face Hub.
  HF_HUB_OFFLINE: If `1`, nothing is downloaded from the Hub.
  LMUData: >-
    The directory for benchmark data, as in VLMEvalKit (default: `data/` in the cache directory).
  XDG_CACHE_HOME: On Linux, the parent of the cache directory `openvlharness/` (default `~/.cache`).
  GLIP_ROOT: A copy of GLIP's ODinW annotation files, which are otherwise downloaded.
  CUDA_VISIBLE_DEVICES: The GPUs to use. If empty or `-1`, the defaults for a CPU apply.

Evaluation:
  JUDGE_MODEL: The judge's model, if there is no `--judge-config`. If it is not set, there is no judge.
  JUDGE_API_BASE: The judge's server. A model with a provider prefix, such as `openai/gpt-4o`, needs none.
  JUDGE_API_KEY: That server's key.
  SCORE_MODE: The box benchmarks' `score_mode`, `constant` or `original`, if `--set` gives none.
  MMDR_JUDGE_PROMPT: >-
    The judged benchmarks' `judge_prompt`: `judge_vdr`, `judge_rs` or `hle`. It overrides `--set`.
  PRED_FORMAT: The format of a run's prediction table, `xlsx` (the default), `tsv` or `json`.
  EVAL_FORMAT: The format of a run's score breakdowns, `csv` (the default) or `json`.
  FULL_TRAJECTORIES_LIMIT: Write `full_trajectories/` for only the first N rows.
  APIBANK_ROOT: >-
    The upstream `api-bank` directory, on whose classes apibank replays calls (the `root` setting).
    Without it, calls are scored by their arguments.
  TOOLHOP_ALLOW_DATASET_EXEC: If `1`, toolhop may run the dataset's own functions, as with `--allow-code`.

Prompt optimization:
  REFLECTION_MODEL_ID: The reflection model, if there is no `--reflection-model`.
  REFLECTION_MODEL_BASE_URL: Its server, if there is no `--reflection-base-url`.
  REFLECTION_MODEL_API_KEY: That server's key. The task model's key is never sent to another server.
  REFLECTION_CONTEXT_LIMIT: Its context window in tokens, if there is no `--reflection-context-limit`.
  PROMPT_GEN_MODEL: The model of `ovl draft-prompts`, if there is no `--model`.
  PROMPT_GEN_BASE_URL: Its server, if there is no `--base-url`.
  PROMPT_GEN_API_KEY: That server's key.

ovl compat promptbench:
  VLLM_BASE_URL: >-
    Becomes `--base-url` (default: `http://localhost:8000/v1`). `OPENAI_API_KEY` is sent to it as
    `MODEL_API_KEY`.
  TASK_ENDPOINTS: Becomes `--base-url` in an optimizer job, and overrides `VLLM_BASE_URL` there.
  MODEL_ID: Becomes `--model`.
  TASK_MODEL_TEMPERATURE: The model's `temperature`.
  TASK_MODEL_TOP_P: The model's `top_p`.
  TASK_MODEL_MAX_TOKENS: The model's `max_tokens`.
  REQUEST_SEED: "`agent.seed`."
  N_AGENTS: "`team.size`, for the independent and decentralized topologies."
  INDEPENDENT_N_AGENTS: Overrides `N_AGENTS` for the independent topology.
  DECENTRALIZED_N_AGENTS: Overrides `N_AGENTS` for the decentralized topology.
  N_ROUNDS: "`team.rounds`, for the decentralized topology."
  DECENTRALIZED_N_ROUNDS: Overrides `N_ROUNDS`.
  TOOLHOP_MAX_TURNS: toolhop's setting `max_turns`.
  TOOLHOP_TOOL_RESULT_CHAR_BUDGET: toolhop's setting `tool_result_chars`.
  LCB_TOOL_TIMEOUT_S: lcb's setting `tool_timeout_s`.
  LCB_TOOL_OUTPUT_CHAR_BUDGET: lcb's setting `tool_output_chars`.
  APPS_TOOL_TIMEOUT_S: apps' setting `tool_timeout_s`.
  APPS_TOOL_OUTPUT_CHAR_BUDGET: apps' setting `tool_output_chars`.
  APPS_TEST_TIMEOUT_S: apps' setting `test_timeout_s`.
  APIBANK_LEVEL: apibank's setting `level`.
  APIBANK_TOOLSEARCHER_SCORER: apibank's setting `toolsearcher_scorer`.
  BFCL_CATEGORY: bfcl's setting `category`.
  SWE_SIF_DIR: swe's setting `sif_dir`.
  SWE_WORK_ROOT: swe's setting `work_root`.
  SWE_PROBLEM_CHAR_BUDGET: swe's setting `problem_chars`.
  SWE_HINTS_CHAR_BUDGET: swe's setting `hints_chars`.
  SWE_SHELL_SANDBOX: The value `0` is refused, since a repository's code runs only in a container.
  MAPRO_INIT_MAX_TOKENS: Becomes `--method-set init_max_tokens=`.
  MAPRO_MUTATE_MAX_TOKENS: Becomes `--method-set mutate_max_tokens=`.
  TAVO_CREDIT: Becomes `--method-set credit=`.
  LOG_LEVEL: At `WARNING` or above, becomes `--quiet`.

ovl compat spatialclaw:
  SPATIAL_AGENT_<SETTING>: >-
    Any SpatialClaw setting but `roles`, in capitals, if no flag or file gives it. A list has commas, a
    boolean is `true`, `1`, `yes`, `false`, `0` or `no`, and `PROMPT_SECTION_ABLATIONS` is JSON. `.env` may
    not set that one, `WORK_DIR`, `SERVE_JSON` or a `*_MODEL_ID`.
  SPATIAL_AGENT_GPU_SERVER: The URL of a router that runs the backends, or `auto` to run them in the process.
  NVIDIA_API_KEY: >-
    The model's key if `llm_api_key` and `MODEL_API_KEY` are empty. After it comes `OPENAI_API_KEY`. Using
    either is announced.
