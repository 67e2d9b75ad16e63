FROM python:3.11-slim AS build
# Optional dependencies, for example --build-arg EXTRAS=anthropic,mcp
ARG EXTRAS=""
# Other packages, with spaces between them, for example --build-arg EXTRA_PACKAGES=langchain-groq
ARG EXTRA_PACKAGES=""
WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY steadycrew steadycrew
COPY configs configs
RUN python -m venv /opt/steadycrew \
    && /opt/steadycrew/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}" $EXTRA_PACKAGES

FROM python:3.11-slim
# A new volume mounted on /data takes this folder's owner.
RUN useradd --uid 10001 --user-group --create-home steadycrew \
    && install --directory --owner steadycrew --group steadycrew /data
COPY --from=build /opt/steadycrew /opt/steadycrew
WORKDIR /app
COPY configs configs
ENV PATH="/opt/steadycrew/bin:$PATH" PYTHONUNBUFFERED=1 SUPPORT_DB=/data/support.db
USER 10001:10001
EXPOSE 8080 8700
CMD ["steadycrew", "worker", "configs/support", "--health", "0.0.0.0:8080"]
