"""The triggers that keep `keepwarm_sums` equal to the calls.

They run in the transaction that changes a call, whoever makes it, and not at all for a row that
is refused as a repeat.
"""

from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, inspect, text


def install(connection: Connection) -> None:
    """In place of any earlier ones, for the columns that the sums now have.

    A column that may be null, such as the model, tells the sums apart. Amounts are never null.
    """
    columns = inspect(connection).get_columns("keepwarm_sums")
    names = [column["name"] for column in columns if column["nullable"]]
    unsummed = ("session", "hour", "day", "traits", "size", *names)
    summed = [column["name"] for column in columns if column["name"] not in unsummed]
    statements = {"sqlite": _sqlite, "postgresql": _postgresql}[connection.dialect.name]
    for statement in statements(names, summed):
        connection.execute(text(statement))


def _sqlite(names: Sequence[str], summed: Sequence[str]) -> Iterator[str]:
    keys = ("hour", "day", "traits", *names)

    def same(row: str) -> str:
        rest = (f"{name} IS {row}.{name}" for name in keys)
        return f"session = coalesce({row}.session, '') AND {' AND '.join(rest)}"

    def change(row: str, sign: str) -> str:
        each = ", ".join(f"{name} = {name} {sign} coalesce({row}.{name}, 0)" for name in summed)
        return f"UPDATE keepwarm_sums SET size = size {sign} 1, {each} WHERE {same(row)};"

    add = f"""
        {change("new", "+")}
        INSERT INTO keepwarm_sums (session, {", ".join((*keys, "size", *summed))})
        SELECT coalesce(new.session, ''), {", ".join(f"new.{name}" for name in keys)}, 1,
            {", ".join(f"coalesce(new.{name}, 0)" for name in summed)}
        WHERE changes() = 0;"""
    take = f"{change('old', '-')} DELETE FROM keepwarm_sums WHERE {same('old')} AND size = 0;"
    for event, body in (("insert", add), ("update", add + take), ("delete", take)):
        yield f"DROP TRIGGER IF EXISTS keepwarm_sum_{event}"
        yield f"""
            CREATE TRIGGER keepwarm_sum_{event} AFTER {event} ON keepwarm_calls
            BEGIN {body} END"""


def _postgresql(names: Sequence[str], summed: Sequence[str]) -> Iterator[str]:
    keys, figures = ("session", "hour", "day", "traits", *names), ("size", *summed)
    columns, rest = ", ".join((*keys, *figures)), ", ".join(keys[1:])
    key, amounts = (", ".join(f"part.{name}" for name in each) for each in (keys, figures))
    changed = f"""
        SELECT coalesce(session, '') AS session, {rest}, count(*) AS size,
            {", ".join(f"coalesce(sum({name}), 0)::bigint AS {name}" for name in summed)}
        FROM changed GROUP BY 1, {rest}"""
    same = f"""
        session = part.session AND hour = part.hour AND traits = part.traits
        AND {" AND ".join(f"{name} IS NOT DISTINCT FROM part.{name}" for name in names)}"""
    # A writer that finds the sum locked starts another beside it, so replicas neither wait for
    # each other nor deadlock.
    add = f"""
        FOR part IN {changed} LOOP
            UPDATE keepwarm_sums SET {", ".join(f"{n} = {n} + part.{n}" for n in figures)}
            WHERE ctid = (
                SELECT ctid FROM keepwarm_sums WHERE {same} LIMIT 1 FOR UPDATE SKIP LOCKED
            );
            IF NOT FOUND THEN
                INSERT INTO keepwarm_sums ({columns}) VALUES ({key}, {amounts});
            END IF;
        END LOOP;"""
    # All of a key's sums are merged, so that its names go with its last call.
    take = f"""
        FOR part IN {changed} ORDER BY 1, {rest} LOOP
            WITH held AS (DELETE FROM keepwarm_sums WHERE {same} RETURNING *)
            INSERT INTO keepwarm_sums ({columns}) SELECT {key}, rest.*
            FROM (
                SELECT {", ".join(f"coalesce(sum({n}), 0) - part.{n} AS {n}" for n in figures)}
                FROM held
            ) rest
            WHERE {" OR ".join(f"rest.{name} <> 0" for name in figures)};
        END LOOP;"""
    for name, body in (("add", add), ("take", take), ("clear", "TRUNCATE keepwarm_sums;")):
        # A plan is kept for the whole connection, so one made for an empty table must not scan.
        yield f"""
            CREATE OR REPLACE FUNCTION keepwarm_sum_{name}() RETURNS trigger LANGUAGE plpgsql
            SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off
            AS $$ DECLARE part record; BEGIN {body} RETURN NULL; END $$"""
    for name, event, rows in (
        ("add", "insert", "REFERENCING NEW TABLE AS changed"),
        ("add", "update", "REFERENCING NEW TABLE AS changed"),
        ("take", "update", "REFERENCING OLD TABLE AS changed"),
        ("take", "delete", "REFERENCING OLD TABLE AS changed"),
        ("clear", "truncate", ""),
    ):
        yield f"DROP TRIGGER IF EXISTS keepwarm_sum_{name}_{event} ON keepwarm_calls"
        yield f"""
            CREATE TRIGGER keepwarm_sum_{name}_{event} AFTER {event} ON keepwarm_calls {rows}
            FOR EACH STATEMENT EXECUTE FUNCTION keepwarm_sum_{name}()"""
