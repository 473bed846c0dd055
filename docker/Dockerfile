# Three images: `services`; `deep`, which adds PyTorch; and `harness`, which is all of fcbench
# without PyTorch, and also runs the MLflow server.
#
#     docker build --file docker/Dockerfile --target services --tag fcbench-services .
#
# For a package mirror, add `--secret id=pip,src=pip.conf`; it leaves no trace in the images.

# Any Debian-like image with Python 3.14 or newer and its venv module.
ARG BASE_IMAGE=python:3.14-slim-trixie

FROM ${BASE_IMAGE} AS base
# /tmp is the one folder that every engine lets every user write to.
ENV PATH=/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt \
    HOME=/tmp OPENBLAS_NUM_THREADS=1 GRPC_VERBOSITY=ERROR
WORKDIR /source
# The `python` images come without the standard library's bytecode, and only root could save it.
RUN useradd --uid 10001 --home-dir /tmp --no-create-home fcbench \
    && install --directory --owner fcbench /artifacts /numba \
    && python3 -m venv /venv \
    && python -m compileall -q -x '/(tests?|site-packages)/' \
        "$(python -c "import sysconfig; print(sysconfig.get_path('stdlib'))")"
COPY constraints.txt ./

FROM base AS requirements
COPY pyproject.toml docker/list_requirements.py ./
RUN python list_requirements.py

FROM base AS wheel
COPY . .
RUN --mount=type=secret,id=pip,target=/etc/pip.conf pip wheel --quiet --no-deps --wheel-dir /wheel .

# The libraries come before the source, so that an edit does not install them again.
FROM base AS services-libraries
COPY --from=requirements /source/services.txt ./
RUN --mount=type=secret,id=pip,target=/etc/pip.conf pip install --quiet --requirement services.txt

FROM services-libraries AS server
# As for local servers: one heap, which keeps the pages that messages pass through.
ENV NUMBA_CACHE_DIR=/numba \
    MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=134217728 \
    THP_MEM_ALLOC_ENABLE=1
EXPOSE 50051
ENTRYPOINT ["python", "-m", "fcbench_services"]

FROM server AS deep-libraries
COPY --from=requirements /source/deep.txt ./
RUN --mount=type=secret,id=pip,target=/etc/pip.conf pip install --quiet --requirement deep.txt

FROM services-libraries AS harness-libraries
COPY --from=requirements /source/harness.txt ./
RUN --mount=type=secret,id=pip,target=/etc/pip.conf pip install --quiet --requirement harness.txt

# fcbench and its compiled loops, which are the same in every image.
FROM services-libraries AS package
COPY --from=wheel /wheel /wheel
COPY docker/compile_loops.py ./
RUN pip install --quiet --no-deps /wheel/*.whl \
    && NUMBA_CACHE_DIR=/numba python compile_loops.py \
    && chown --recursive fcbench /numba \
    && mkdir /package \
    && cd / && tar -c numba venv/bin/fcbench venv/lib/*/site-packages/fcbench* | tar -x -C /package

FROM harness-libraries AS harness
COPY --from=package /package /
WORKDIR /tmp
# So that it can be written to under `docker run --read-only`, and is on disk.
VOLUME /tmp
USER 10001
ENTRYPOINT ["fcbench"]

FROM deep-libraries AS deep
COPY --from=package /package /
WORKDIR /tmp
USER 10001

FROM server AS services
COPY --from=package /package /
WORKDIR /tmp
USER 10001
