.PHONY: setup test check check-install format docs

# The reference pages that scripts/reference.py generates from the source.
GENERATED = $(addprefix docs/reference/,cli.md python.md configuration.md environment.md kernel.md)

setup:
	@scripts/setup dev

test: setup
	@echo "The first run downloads SmolVLM, DETR, MiniLM, DINOv2, SAM and Whisper (3 GB) from huggingface.co."
	.venv/bin/pytest -n auto --maxprocesses 4 --dist loadfile

check: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/cog -I scripts --check --check-fail-msg 'Run `make format`.' $(GENERATED)
	$(MAKE) docs

check-install: setup
	.venv/bin/python scripts/check_install.py platforms floors

docs: setup
	.venv/bin/mkdocs build

format: setup
	.venv/bin/ruff check --select I --fix .
	.venv/bin/ruff format .
	.venv/bin/cog -I scripts -r -U $(GENERATED)
