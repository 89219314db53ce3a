# PostgreSQL. Exports TEST_POSTGRES_BIN: tests start clusters of their own, in order to stop them.
postgres_programs() { compgen -G '/usr/lib/postgresql/*/bin/initdb' | sort -V | tail -n 1; }

need_program "$(postgres_programs || echo initdb-is-absent)" postgresql
TEST_POSTGRES_BIN="$(dirname "$(postgres_programs)")"
export TEST_POSTGRES_BIN
