# Targets: cpu (the default), cuda and neuron. docs/docker.md has the commands.

# Debian or Ubuntu, with Python 3.11 or later in its packages. neuron needs Ubuntu 24.04 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS system
ARG DEBIAN_FRONTEND=noninteractive
# The fonts stand in for the Chinese, Japanese and Korean ones that many PDFs do not embed.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates fonts-noto-cjk python3-venv tini \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && useradd --uid 10001 --home-dir /cache vlm \
    && install --directory --mode 1777 /cache
# The host is a variable, not a default argument, so that it holds when flags are given.
# USER and the cache's mode are for a --user that has no name here.
ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    USER=vlm \
    XDG_CACHE_HOME=/cache \
    VLM_SERVER_HOST=0.0.0.0
COPY deploy/health.py /opt/health.py
EXPOSE 8000
# A first start downloads the model, and on Trainium compiles it.
HEALTHCHECK --interval=15s --timeout=10s --start-period=2h CMD ["python", "/opt/health.py"]
# Process 1 ignores signals for which it has no handler yet; tini always passes them on.
ENTRYPOINT ["tini", "-s", "--", "vlm-server", "serve"]
CMD []


FROM system AS wheel
ARG PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source


FROM system AS cuda
ARG PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL TORCH=2.13.0
# torch brings CUDA's libraries. Triton compiles its launchers at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install "torch==${TORCH}" \
    && python -c "import torch; assert torch.version.cuda, 'pip took a torch without CUDA'"
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[client,cuda,pdf,video]"
ENV VLM_SERVER_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
USER 10001


FROM system AS neuron
ARG PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL TORCH=2.14.0
ARG NEURON_APT_URL=""
# The driver, aws-neuronx-dkms, belongs on the host.
RUN : "${NEURON_APT_URL:?must be the address of the Neuron apt repository}" \
    && : "${PIP_EXTRA_INDEX_URL:?must hold the address of the Neuron pip index}" \
    && apt-get update \
    && apt-get install --yes --no-install-recommends curl g++ python3-dev \
    && curl --fail --location --output /usr/share/keyrings/neuron.asc \
        "${NEURON_APT_URL}/GPG-PUB-KEY-AMAZON-AWS-NEURON.PUB" \
    && . /etc/os-release \
    && echo "deb [signed-by=/usr/share/keyrings/neuron.asc] ${NEURON_APT_URL} ${VERSION_CODENAME} main" \
        > /etc/apt/sources.list.d/neuron.list \
    && apt-get update \
    && apt-get install --yes aws-neuronx-collectives aws-neuronx-runtime-lib aws-neuronx-tools \
    && rm -rf /var/lib/apt/lists/*
RUN pip install "torch==${TORCH}"
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[client,neuron,pdf,video]"
ENV PATH=/opt/aws/neuron/bin:$PATH \
    VLM_SERVER_DEVICE=neuron
# The compiler needs a folder that it may write to.
WORKDIR /tmp
VOLUME /cache
USER 10001


FROM system AS cpu
ARG PIP_CERT PIP_EXTRA_INDEX_URL PIP_FIND_LINKS PIP_INDEX_URL TORCH=2.13.0
# torch goes first and alone: pip's variables decide which build it is, and its layer is kept.
RUN pip install "torch==${TORCH}"
COPY --from=wheel /wheel /wheel
RUN pip install "$(echo /wheel/*.whl)[client,pdf,video]"
VOLUME /cache
USER 10001
