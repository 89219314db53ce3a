# Redis. Tests stop and freeze it, so each starts its own. Exports TEST_REDIS_SERVER.
need_program redis-server redis-server

TEST_REDIS_SERVER="$(command -v redis-server)"
export TEST_REDIS_SERVER
