# The proxy, with its ledger in PostgreSQL, and its budgets and learned state in Redis.
# Put the four secrets in a file named .env beside this one. Both passwords go into URLs,
# so make them of letters and digits, as `openssl rand -hex 32` does.
name: keepwarm

services:
  keepwarm:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      KEEPWARM_PROXY__TOKEN: ${KEEPWARM_PROXY__TOKEN:?set it in .env}
      KEEPWARM_PROXY__ALLOWED_HOSTS: '["keepwarm"]' # the name that other services use
      KEEPWARM_SECRET: ${KEEPWARM_SECRET:?set it in .env}
      KEEPWARM_LEDGER: postgresql://keepwarm:${POSTGRES_PASSWORD:?set it in .env}@postgres/keepwarm
      KEEPWARM_SHARED_STATE: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    ports:
      - 127.0.0.1:7411:7411
    volumes:
      - data:/var/lib/keepwarm # rows wait here while PostgreSQL is away
    depends_on:
      postgres:
        condition: service_healthy
      redis:
        condition: service_healthy
    stop_grace_period: 630s # open calls get 600 seconds, and then the last rows are stored
    restart: unless-stopped

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: keepwarm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=keepwarm]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

  redis:
    image: redis:7
    # A total that Redis evicted or forgot would let a budget be spent again.
    command:
      - redis-server
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
      - --requirepass
      - ${REDIS_PASSWORD:?set it in .env}
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s
      start_period: 30s
    restart: unless-stopped

volumes:
  data:
  postgres:
  redis:
