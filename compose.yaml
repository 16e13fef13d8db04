# Servers for trying Backstop, reachable from this machine only:
#
#   docker compose up --wait
#
# To run the tests against them:
#
#   export BACKSTOP_TEST_AMQP_URL=amqp://guest:guest@127.0.0.1:5672/
#   export BACKSTOP_TEST_MANAGEMENT_URL=http://guest:guest@127.0.0.1:15672
#   export BACKSTOP_TEST_REDIS_URL=redis://127.0.0.1:6379
#   export BACKSTOP_TEST_POSTGRES_URL='postgres://postgres:postgres@127.0.0.1:5432/postgres?sslmode=disable'
#   go test ./...
name: backstop

services:
  rabbitmq:
    image: rabbitmq:4.2-management
    hostname: rabbitmq # The node finds its data by its host name.
    ports: ["127.0.0.1:5672:5672", "127.0.0.1:15672:15672"]
    healthcheck:
      # Run as root, the check could create a cookie that the node cannot read.
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_running]
      interval: 5s
      timeout: 15s
      retries: 24

  redis:
    image: redis:8
    # A forgotten key lets a duplicate through, so every write goes to disk.
    command: [redis-server, --appendonly, "yes", --appendfsync, always]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 30

  postgres:
    image: postgres:18
    command: [postgres, -c, max_connections=300]
    environment:
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres]
      interval: 2s
      retries: 30
