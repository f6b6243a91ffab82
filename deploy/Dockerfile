# From the top of the repository: docker build -f deploy/Dockerfile -t ssglm .
ARG PYTHON=python:3.14-slim

FROM ${PYTHON} AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY mpc mpc
COPY parties parties
COPY ssglm ssglm
# The bytecode stays: on a read-only root, every health check would otherwise compile it again.
RUN python -m venv --without-pip /opt/ssglm \
 && python -m pip --python /opt/ssglm/bin/python install \
    --no-cache-dir --only-binary :all: ".[two-party,dask]" \
 && cd /opt/ssglm/lib/python3*/site-packages \
 && find pandas pyarrow scipy -type d -name tests -prune -exec rm -r {} + \
 && rm -rf jaxlib/include pyarrow/include

FROM ${PYTHON} AS base
RUN groupadd --gid 10001 ssglm \
 && useradd --uid 10001 --gid 10001 --no-create-home --shell /usr/sbin/nologin ssglm
# An empty named volume takes the owner of the directory that it is mounted on.
RUN install -d -o 10001 -g 10001 -m 0755 /etc/ssglm /var/lib/ssglm
COPY --from=build /opt/ssglm /opt/ssglm
ENV PATH=/opt/ssglm/bin:$PATH
# What ssglm/client/local.py gives its daemons: one BLAS thread, and a heap that keeps large temporaries.
ENV OPENBLAS_NUM_THREADS=1 \
    MALLOC_ARENA_MAX=1 \
    MALLOC_MMAP_THRESHOLD_=33554432 \
    MALLOC_TRIM_THRESHOLD_=536870912 \
    MALLOC_TOP_PAD_=16777216 \
    GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
    JAX_PLATFORMS=cpu
USER 10001:10001
EXPOSE 7100
# No shell stands in between, so SIGTERM reaches the daemon.
ENTRYPOINT ["ssglm"]
CMD ["--help"]

FROM base AS demo
USER 0:0
RUN install -d -o 10001 -g 10001 -m 0755 \
    /members/insurer /members/clinic /members/dealer /members/ana \
    /members/north /members/south /members/west /members/sam \
    /members/fund /members/hospital /members/notary /members/dana \
    /members/fund-dask /members/hospital-dask /etc/dask-tls /scratch
COPY --chown=10001:10001 deploy/demo /opt/demo
USER 10001:10001

# Last, so that a build with no --target leaves the demo out.
FROM base AS runtime
