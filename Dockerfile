# docker build -t tokend .
# docker build -t tokend:smollm2 --target baked --build-arg MODELS=HuggingFaceTB/SmolLM2-135M-Instruct .

# Any Debian or Ubuntu image whose python3 is 3.11 or later. constraints.txt is pinned for 3.11.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS interpreter
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates libstdc++6 python3 \
    && apt-get clean && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 tokend \
    && useradd --uid 10001 --gid 10001 --no-create-home --home-dir /tmp --shell /usr/sbin/nologin tokend \
    && install -d -o tokend -g tokend /run/tokend

FROM interpreter AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends g++ python3-dev python3-venv \
    && python3 -m venv /opt/tokend
COPY . /source
# A plain install goes on without the kernel if it fails to compile. An image must not.
RUN /opt/tokend/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[all]" \
    && /opt/tokend/bin/python -c "import tokend.text.backends.kernel._native" \
    && /opt/tokend/bin/pip uninstall -y pip setuptools

FROM interpreter AS server
COPY --from=build /opt/tokend /opt/tokend
# Only /tmp is written to, and only by downloads from the Hub.
ENV PATH=/opt/tokend/bin:$PATH \
    HF_HOME=/tmp/huggingface \
    TOKEND_LISTEN=0.0.0.0:50051 \
    TOKEND_HTTP=0.0.0.0:8080 \
    TOKEND_MONITOR=0.0.0.0:8081
# A number, or Kubernetes cannot verify runAsNonRoot.
USER 10001:10001
EXPOSE 50051 8080 8081
# The monitor address has no TLS, so this works whatever guards the other two.
HEALTHCHECK --interval=10s --timeout=3s --start-period=120s CMD ["python", "-S", "-c", \
    "import http.client, os, sys; c = http.client.HTTPConnection(os.environ['TOKEND_MONITOR']); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
# No shell and no init: the supervisor is the first process, reaps its workers and drains them on SIGTERM.
ENTRYPOINT ["tokend"]
CMD ["serve"]

# Holds MODELS, Hub sources as `tokend serve` takes them, and starts without a network.
FROM server AS baked
ARG MODELS
ENV TOKEND_MODELS=${MODELS} HF_HUB_CACHE=/opt/models
USER 0:0
# Loading a model downloads it, and fails the build if it could not be served.
RUN --mount=type=secret,id=hf_token HF_TOKEN_PATH=/run/secrets/hf_token python -c \
    "import sys; from tokend.text.loading import load_model; [load_model(source) for source in sys.argv[1:]]" \
    ${MODELS:?name the models with --build-arg MODELS=org/model} \
    && chmod -R a+rX /opt/models && rm -rf "$HF_HOME"
ENV HF_HUB_OFFLINE=1
USER 10001:10001

FROM server
