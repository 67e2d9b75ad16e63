# Temporal on PostgreSQL, its UI, Redis, a worker that serves the support crew, and the console.
# Needs Docker Compose 2.23.1 or later.
#
#   printf 'POSTGRES_PASSWORD=%s\nREDIS_PASSWORD=%s\n' $(openssl rand -hex 24) $(openssl rand -hex 24) >> .env
#   OPENAI_API_KEY=... docker compose up --detach --build
#   docker compose exec server steadycrew token new "$USER" --role operator
#
# Sign in with that token at http://127.0.0.1:8700. The Temporal UI is at http://127.0.0.1:8233.
# Temporal has no authentication here, and the console no TLS, so ports are on loopback only.
name: steadycrew

x-postgres-password: &postgres-password ${POSTGRES_PASSWORD:?set it in .env, as the top of docker-compose.yml shows}

x-checks: &checks
  interval: 5s
  timeout: 5s
  retries: 12
  start_period: 60s

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    environment:
      POSTGRES_USER: temporal
      POSTGRES_PASSWORD: *postgres-password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      <<: *checks
      # Over TCP: while it first sets itself up, the image runs a passing server on the Unix socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=temporal]

  # The server's image makes neither tables nor a namespace. Both jobs are safe to run again.
  temporal-schema:
    image: &admin-tools temporalio/admin-tools:1.31.0
    depends_on:
      postgres: {condition: service_healthy}
    environment:
      SQL_PASSWORD: *postgres-password
    entrypoint: [/bin/sh, -euc]
    command:
      - |
        migrate() {
          tool="temporal-sql-tool --plugin postgres12 --ep postgres -p 5432 -u temporal --db $$1"
          $$tool create
          $$tool setup-schema -v 0.0
          $$tool update-schema -d /etc/temporal/schema/postgresql/v12/$$2/versioned
        }
        migrate temporal temporal
        migrate temporal_visibility visibility

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    depends_on:
      temporal-schema: {condition: service_completed_successfully}
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: temporal
      POSTGRES_PWD: *postgres-password
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: &dynamic-config /etc/temporal/dynamic-config.yaml
    configs:
      - {source: temporal, target: *dynamic-config}
    ports:
      - 127.0.0.1:7233:7233
    healthcheck:
      <<: *checks
      test: [CMD, nc, -z, 127.0.0.1, "7233"]

  temporal-namespace:
    image: *admin-tools
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    entrypoint: [/bin/sh, -euc]
    command:
      - |
        for attempt in $$(seq 60); do
          temporal operator namespace describe --namespace default && exit 0
          temporal operator namespace create --namespace default --retention 30d || sleep 2
        done
        exit 1

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    depends_on:
      temporal: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:8233:8080
    healthcheck:
      <<: *checks
      test: [CMD, nc, -z, 127.0.0.1, "8080"]

  redis:
    image: redis:8
    restart: unless-stopped
    command: [redis-server, /etc/steadycrew-redis.conf]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env, as the top of docker-compose.yml shows}
    configs:
      - {source: redis, target: /etc/steadycrew-redis.conf}
    volumes:
      - redis:/data
    ports:
      - 127.0.0.1:6379:6379
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  worker:
    build: &build
      context: .
      args:
        EXTRAS: ${EXTRAS:-}
        EXTRA_PACKAGES: ${EXTRA_PACKAGES:-}
    restart: unless-stopped
    init: true
    # Time to finish the calls in flight. Any that are cut off are taken up by the next worker.
    stop_grace_period: 60s
    command: [steadycrew, worker, configs/support, --health, "0.0.0.0:8080"]
    depends_on: &servers
      temporal-namespace: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
      SUPPORT_DB: /data/support.db
      STEADYCREW_KEYS:
      STEADYCREW_URL:
      # A name with no value is passed on from your shell or .env, and stays unset if it is in neither.
      # They are listed, because `env_file: .env` would give the worker PostgreSQL's password too.
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
      AWS_BEARER_TOKEN_BEDROCK:
      AWS_REGION:
      AZURE_OPENAI_API_KEY:
      AZURE_OPENAI_ENDPOINT:
      OPENAI_API_VERSION:
      DEEPSEEK_API_KEY:
      GEMINI_API_KEY:
      GOOGLE_API_KEY:
      GROQ_API_KEY:
      MISTRAL_API_KEY:
      OLLAMA_API_KEY:
      OPENROUTER_API_KEY:
      XAI_API_KEY:
    volumes:
      - support:/data
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz', timeout=4)"]

  # The console and the HTTP API. It runs no crew's code, and so needs no model's key.
  server:
    build: *build
    restart: unless-stopped
    init: true
    command: [steadycrew, serve, --host, 0.0.0.0, --port, "8700"]
    depends_on: *servers
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_UI_URL: http://127.0.0.1:8233
      REDIS_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
      STEADYCREW_KEYS:
      STEADYCREW_URL:
      STEADYCREW_OIDC_ISSUER:
      STEADYCREW_OIDC_CLIENT_ID:
      STEADYCREW_OIDC_CLIENT_SECRET:
      STEADYCREW_OIDC_AUDIENCE:
      STEADYCREW_OIDC_SCOPES:
      STEADYCREW_OIDC_ID_CLAIM:
      STEADYCREW_OIDC_TENANT_CLAIM:
      STEADYCREW_OIDC_ROLES_CLAIM:
    ports:
      - 127.0.0.1:8700:8700
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8700/healthz', timeout=4)"]

configs:
  temporal:
    content: |
      system.enableActivityEagerExecution: [{value: true}]
      history.transferProcessorMaxPollRPS: [{value: 1000}]
      matching.enableFairness: [{value: true}]
      matching.numTaskqueueWritePartitions: [{value: 1}]
  redis:
    content: |
      requirepass "${REDIS_PASSWORD}"
      dir /data
      appendonly yes
      appendfsync always
      maxmemory-policy noeviction

volumes:
  postgres:
  redis:
  support:
