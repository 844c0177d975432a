# From the repository's root: docker build -f deploy/Dockerfile -t pdrouter:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# With kubernetes,otel,worker,ucx the image also runs real models, and is gigabytes larger.
ARG EXTRAS=kubernetes,otel
# The token path is compiled here, and the compiler stays out of the image.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
ENV HATCH_BUILD_HOOKS_ENABLE=1
WORKDIR /source
COPY pyproject.toml hatch_build.py constraints.txt README.md ./
COPY kvtransfer kvtransfer
COPY pdrouter pdrouter
RUN python -m venv --without-pip /opt/pdrouter \
 && pip --python /opt/pdrouter/bin/python install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
COPY --from=build /opt/pdrouter /opt/pdrouter
ENV PATH=/opt/pdrouter/bin:$PATH PYTHONUNBUFFERED=1 XDG_STATE_HOME=/var/lib
# Drains are kept here. A new volume takes the folder's owner.
RUN install -d -o 65532 -g 0 -m 770 /var/lib/pdrouter
# A number, so that Kubernetes can verify runAsNonRoot. Any other user works too.
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["pdrouter"]
CMD ["--help"]
