# Reading, search and extraction, with a served model. For the detector and in-process models too,
# build with --build-arg EXTRAS=local,spatial,eval.
FROM python:3.13-slim
ARG EXTRAS=documents,spatial,eval
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tesseract-ocr \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir uv==0.14.0 \
    && uv pip install --system --no-cache --torch-backend cpu -c constraints.txt ".[${EXTRAS}]" \
    && useradd --create-home --uid 1000 ovl
USER 1000
WORKDIR /home/ovl
ENTRYPOINT ["ovl"]
CMD ["ui", "--host", "0.0.0.0", "--port", "8131", "--no-browser"]
