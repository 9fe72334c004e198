# From the repository root: docker build -f docker/Dockerfile -t espalier .
# The toolkit has the major version of torch's CUDA. It stays in the image: DeepSpeed and Triton compile at run time.
# This Ubuntu's Python is 3.14.
FROM nvidia/cuda:13.3.1-devel-ubuntu26.04

# Ubuntu drops superseded package versions, so pins on these would soon stop resolving.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ibverbs-providers libibverbs1 librdmacm1t64 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY constraints.txt /opt/espalier/constraints.txt
WORKDIR /opt/espalier
# The large packages come before the source, so a change of code does not download them again.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt torch "flash-attn-4[cu13]"

COPY pyproject.toml README.md LICENSE ./
COPY trainer trainer
COPY launch launch
RUN pip install --no-cache-dir --constraint constraints.txt ".[flash]" \
    && rm -rf build trainer ./*.egg-info \
    && python -c "import torch, flash_attn.cute; assert torch.version.cuda == '13.2', torch.version.cuda"

# Apptainer and Pyxis mount the user's home folder, whose packages must not replace the pinned ones.
ENV PYTHONNOUSERSITE=1
WORKDIR /workspace
# No wrapper script: the command is process 1, and gets the signal of `docker stop`.
ENTRYPOINT []
CMD ["trainer", "--help"]
