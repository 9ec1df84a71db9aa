-- One row. Every change to the log locks it first, so positions commit in order and without gaps.
CREATE TABLE refold_store.log (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    version integer NOT NULL,
    size bigint NOT NULL DEFAULT 0,
    copying boolean NOT NULL,
    restored_at bigint
);

CREATE TABLE refold_store.records (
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

CREATE TABLE refold_store.heads (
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
CREATE INDEX ON refold_store.heads (queue, wake, stream) WHERE owner = 0 AND wake IS NOT NULL;
CREATE INDEX ON refold_store.heads (owner, poked) WHERE owner <> 0;

CREATE TABLE refold_store.rows (
    key bytea PRIMARY KEY,
    value bytea NOT NULL
);

-- The planner's statistics would keep samples of content, out of an erasure's reach.
ALTER TABLE refold_store.records ALTER body SET STATISTICS 0, ALTER salt SET STATISTICS 0;
ALTER TABLE refold_store.rows ALTER value SET STATISTICS 0;

-- Each handle that writes. Its session holds the advisory lock `id`.
CREATE TABLE refold_store.writers (
    id bigint PRIMARY KEY,
    lease interval NOT NULL,
    heard timestamptz NOT NULL DEFAULT now(),
    -- Names a file that its process keeps locked, by which its own machine can tell its death.
    mark text,
    queues bytea[] NOT NULL,
    -- Its last commit, and the size of the log before it: what it reads back after a lost reply.
    receipt bigint NOT NULL,
    base bigint NOT NULL DEFAULT 0,
    ended timestamptz
);
CREATE INDEX ON refold_store.writers (ended);

-- Release the streams of writers that are dead, or of the caller as it closes.
CREATE FUNCTION refold_store.end_writers(ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- One that has returned is spared. The others cannot return until this is done.
    gone bigint[] := ARRAY(SELECT id FROM unnest(ids) id WHERE pg_try_advisory_xact_lock_shared(id));
BEGIN
    PERFORM FROM refold_store.log WHERE one FOR UPDATE;
    UPDATE refold_store.heads SET owner = 0, poked = false, revision = revision + 1
    WHERE owner <> 0 AND owner = ANY (gone);
    UPDATE refold_store.writers SET ended = now() WHERE id = ANY (gone);
    DELETE FROM refold_store.writers WHERE ended < now() - interval '1 day';
END
$$;

-- Write a plan down, and return the size of the log before it; or return NULL, if a head that
-- it was made from has changed. The plan numbers its records from 1. Their positions, and so
-- their hashes, are settled here, so that the lock is never held while waiting for a client.
CREATE FUNCTION refold_store.commit(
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
    SELECT size INTO STRICT start FROM refold_store.log WHERE one FOR UPDATE;
    IF EXISTS (
        SELECT FROM unnest(seen_stream, seen_revision) seen (stream, revision)
        LEFT JOIN refold_store.heads h USING (stream) WHERE coalesce(h.revision, 0) <> seen.revision
    ) THEN
        RETURN NULL;
    END IF;

    FOR r IN
        SELECT u.*, h.position, h.hash
        FROM unnest(r_stream, r_seq, r_time, r_codec, r_digest, r_previous)
            WITH ORDINALITY u (stream, seq, time, codec, digest, previous, n)
        LEFT JOIN refold_store.heads h USING (stream) ORDER BY n
    LOOP
        links[r.n] := coalesce(start + nullif(r.previous, 0), r.position, 0);
        hashes[r.n] := sha256(
            int8send(start + r.n) || r.stream || int8send(r.seq) || int8send(r.time)
            || substr(int8send(r.codec), 8) || r.digest
            || coalesce(hashes[r.previous], r.hash, no_hash)
        );
    END LOOP;
    INSERT INTO refold_store.records
    SELECT start + n, stream, seq, time, codec, digest, hash, salt, body, previous
    FROM unnest(r_stream, r_seq, r_time, r_codec, r_digest, hashes, r_salt, r_body, links)
        WITH ORDINALITY u (stream, seq, time, codec, digest, hash, salt, body, previous, n);

    INSERT INTO refold_store.heads AS h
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
        UPDATE refold_store.records SET salt = '', body = ''
        FROM unnest(h_stream, h_erased) u (stream, erased)
        WHERE u.erased AND records.stream = u.stream;
    END IF;

    IF cardinality(v_key) > 0 THEN
        DELETE FROM refold_store.rows USING unnest(v_key, v_value) u (key, value)
        WHERE u.value IS NULL AND rows.key = u.key;
        INSERT INTO refold_store.rows
        SELECT * FROM unnest(v_key, v_value) u (key, value) WHERE value IS NOT NULL
        ON CONFLICT (key) DO UPDATE SET value = excluded.value;
    END IF;

    UPDATE refold_store.writers SET receipt = new_receipt, base = start, heard = clock_timestamp()
    WHERE id = writer;
    IF cardinality(r_stream) > 0 THEN
        UPDATE refold_store.log SET size = start + cardinality(r_stream) WHERE one;
        NOTIFY refold;
    END IF;
    RETURN start;
END
$$;
