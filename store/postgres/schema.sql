CREATE SCHEMA IF NOT EXISTS refold;

-- One row. Every change to the log locks it first, so positions commit in order and without gaps.
CREATE TABLE refold.log (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    version integer NOT NULL,
    size bigint NOT NULL DEFAULT 0,
    copying boolean NOT NULL,
    restored_at bigint
);

CREATE TABLE refold.records (
    position bigint PRIMARY KEY,
    stream bytea NOT NULL,
    seq bigint NOT NULL,
    time bigint NOT NULL,
    codec smallint NOT NULL,
    digest bytea NOT NULL,
    hash bytea NOT NULL,
    salt bytea NOT NULL,
    body bytea NOT NULL,
    previous bigint NOT NULL,
    UNIQUE (stream, seq)
);

CREATE TABLE refold.heads (
    stream bytea PRIMARY KEY,
    seq bigint NOT NULL,
    position bigint NOT NULL,
    hash bytea NOT NULL,
    owner bigint NOT NULL,
    queue bytea,
    wake bigint,
    poked boolean NOT NULL,
    erased boolean NOT NULL,
    revision bigint NOT NULL DEFAULT 1
) WITH (fillfactor = 70);
CREATE INDEX ON refold.heads (queue, wake, stream) WHERE owner = 0 AND wake IS NOT NULL;
CREATE INDEX ON refold.heads (owner, poked) WHERE owner <> 0;

CREATE TABLE refold.rows (
    key bytea PRIMARY KEY,
    value bytea NOT NULL
);

-- The planner's statistics would keep samples of content, out of an erasure's reach.
ALTER TABLE refold.records ALTER body SET STATISTICS 0, ALTER salt SET STATISTICS 0;
ALTER TABLE refold.rows ALTER value SET STATISTICS 0;

-- Each handle that writes. Its session holds the advisory lock `id`.
CREATE TABLE refold.writers (
    id bigint PRIMARY KEY,
    lease interval NOT NULL,
    server_start timestamptz NOT NULL,
    queues bytea[] NOT NULL,
    -- Its last commit, and the size of the log before it: what it reads back after a lost reply.
    receipt bigint NOT NULL,
    base bigint NOT NULL DEFAULT 0,
    found_dead timestamptz
);
CREATE INDEX ON refold.writers (found_dead);

-- A restart of the server ends every session, so each writer has one lease in which to return.
CREATE FUNCTION refold.alive(writer refold.writers) RETURNS boolean LANGUAGE sql AS $$
    SELECT writer.found_dead IS NULL AND (
        writer.server_start <> pg_postmaster_start_time()
            AND now() < pg_postmaster_start_time() + writer.lease
        OR NOT pg_try_advisory_xact_lock_shared(writer.id)
    )
$$;

CREATE FUNCTION refold.release_the_dead(caller bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- Probing takes the lock of each, so that none can return until this is done.
    dead bigint[] := ARRAY(
        SELECT id FROM refold.writers w
        WHERE found_dead IS NULL AND id <> caller AND NOT refold.alive(w)
    );
BEGIN
    IF dead <> '{}' THEN
        PERFORM FROM refold.log WHERE one FOR UPDATE;
        UPDATE refold.heads SET owner = 0, poked = false, revision = revision + 1
        WHERE owner <> 0 AND owner = ANY (dead);
        UPDATE refold.writers SET found_dead = now() WHERE id = ANY (dead);
        DELETE FROM refold.writers WHERE found_dead < now() - interval '1 day';
    END IF;
END
$$;

-- Write a plan down, and return the size of the log before it; or return NULL, if a head that
-- it was made from has changed. The plan numbers its records from 1. Their positions, and so
-- their hashes, are settled here, so that the lock is never held while waiting for a client.
CREATE FUNCTION refold.commit(
    writer bigint, new_receipt bigint,
    seen_stream bytea[], seen_revision bigint[],
    r_stream bytea[], r_seq bigint[], r_time bigint[], r_codec bigint[], r_digest bytea[],
    r_salt bytea[], r_body bytea[], r_previous bigint[],
    h_stream bytea[], h_seq bigint[], h_last bigint[], h_owner bigint[], h_queue bytea[],
    h_wake bigint[], h_poked boolean[], h_erased boolean[],
    v_key bytea[], v_value bytea[]
) RETURNS bigint LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    no_hash CONSTANT bytea := decode(repeat('00', 32), 'hex');
    start bigint;
    r record;
    hashes bytea[] := '{}';
    links bigint[] := '{}';
BEGIN
    SELECT size INTO STRICT start FROM refold.log WHERE one FOR UPDATE;
    IF EXISTS (
        SELECT FROM unnest(seen_stream, seen_revision) seen (stream, revision)
        LEFT JOIN refold.heads h USING (stream) WHERE coalesce(h.revision, 0) <> seen.revision
    ) THEN
        RETURN NULL;
    END IF;

    FOR r IN
        SELECT u.*, h.position, h.hash
        FROM unnest(r_stream, r_seq, r_time, r_codec, r_digest, r_previous)
            WITH ORDINALITY u (stream, seq, time, codec, digest, previous, n)
        LEFT JOIN refold.heads h USING (stream) ORDER BY n
    LOOP
        links[r.n] := coalesce(start + nullif(r.previous, 0), r.position, 0);
        hashes[r.n] := sha256(
            int8send(start + r.n) || r.stream || int8send(r.seq) || int8send(r.time)
            || substr(int8send(r.codec), 8) || r.digest
            || coalesce(hashes[r.previous], r.hash, no_hash)
        );
    END LOOP;
    INSERT INTO refold.records
    SELECT start + n, stream, seq, time, codec, digest, hash, salt, body, previous
    FROM unnest(r_stream, r_seq, r_time, r_codec, r_digest, hashes, r_salt, r_body, links)
        WITH ORDINALITY u (stream, seq, time, codec, digest, hash, salt, body, previous, n);

    INSERT INTO refold.heads AS h
    SELECT stream, seq, coalesce(start + nullif(last, 0), 0), coalesce(hashes[last], no_hash),
        owner, queue, wake, poked, erased
    FROM unnest(h_stream, h_seq, h_last, h_owner, h_queue, h_wake, h_poked, h_erased)
        u (stream, seq, last, owner, queue, wake, poked, erased)
    ON CONFLICT (stream) DO UPDATE SET
        seq = excluded.seq, position = greatest(excluded.position, h.position),
        hash = CASE WHEN excluded.position > 0 THEN excluded.hash ELSE h.hash END,
        owner = excluded.owner, queue = excluded.queue, wake = excluded.wake,
        poked = excluded.poked, erased = excluded.erased, revision = h.revision + 1;
    IF true = ANY (h_erased) THEN
        UPDATE refold.records SET salt = '', body = ''
        FROM unnest(h_stream, h_erased) u (stream, erased)
        WHERE u.erased AND records.stream = u.stream;
    END IF;

    IF cardinality(v_key) > 0 THEN
        DELETE FROM refold.rows USING unnest(v_key, v_value) u (key, value)
        WHERE u.value IS NULL AND rows.key = u.key;
        INSERT INTO refold.rows
        SELECT * FROM unnest(v_key, v_value) u (key, value) WHERE value IS NOT NULL
        ON CONFLICT (key) DO UPDATE SET value = excluded.value;
    END IF;

    UPDATE refold.writers SET receipt = new_receipt, base = start WHERE id = writer;
    IF cardinality(r_stream) > 0 THEN
        UPDATE refold.log SET size = start + cardinality(r_stream) WHERE one;
        PERFORM pg_notify('refold', (start + cardinality(r_stream))::text);
    END IF;
    RETURN start;
END
$$;
