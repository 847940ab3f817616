FROM vllm/vllm-openai:v0.32.0

COPY pyproject.toml README.md LICENSE /src/
COPY deploy/install.sh /src/
COPY deploy/image /src/image
COPY gate /src/gate
COPY server /src/server
COPY clients /src/clients

RUN sh /src/install.sh '/src[server]' \
    && useradd --uid 10001 --create-home logitgate \
    && sh /src/image/install-files "$(command -v vllm)" \
    && rm -r /src

USER 10001
WORKDIR /home/logitgate
# Torch looks up the user's name, and USER supplies it for a user id that /etc/passwd lacks.
ENV HOME=/home/logitgate \
    USER=logitgate \
    HF_HOME=/models/huggingface \
    VLLM_CACHE_ROOT=/models/vllm \
    LOGITGATE_CACHE_DIR=/models/logitgate \
    LOGITGATE_STATE_DIR=/state \
    LOGITGATE_URL_FILE=/tmp/logitgate.url \
    LOGITGATE_BIND=0.0.0.0 \
    LOGITGATE_CONFIG=gpu

EXPOSE 8000
# The first start downloads the model and compiles it.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m CMD ["logitgate-healthcheck"]
ENTRYPOINT ["logitgate-entrypoint"]
CMD ["serve"]
