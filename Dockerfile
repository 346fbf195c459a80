# docker build -t quire .
ARG CUDA=13.0.2

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
ARG QUIRE_CUDA_ARCHS="80;90a;100;120"
WORKDIR /quire
COPY scripts/setup scripts/fetch_deps.py scripts/
RUN scripts/setup
COPY . .
RUN scripts/build -DQUIRE_TESTS=OFF quire

FROM nvidia/cuda:${CUDA}-runtime-ubuntu24.04
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates libssl3t64 \
 && rm -rf /var/lib/apt/lists/* \
 && install -d -o 1000 -g 1000 /cache
COPY --from=build /quire/build/quire /usr/local/bin/quire
USER 1000:1000
ENV HF_HOME=/cache
EXPOSE 8000
ENTRYPOINT ["quire", "serve"]
