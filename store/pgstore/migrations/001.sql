CREATE TABLE backstop_schema (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- One row for each handled message.
CREATE TABLE backstop_inbox (
    key        bytea PRIMARY KEY,
    expires_at timestamptz NOT NULL
);
CREATE INDEX backstop_inbox_expiry ON backstop_inbox (expires_at);

-- One row for each message that the broker has yet to confirm. The table is
-- small but churns, so it is vacuumed by the count of dead rows alone.
CREATE TABLE backstop_outbox (
    id          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    destination text NOT NULL,
    topic       text NOT NULL,
    uuid        bytea NOT NULL,
    metadata    bytea[] NOT NULL, -- name, value, name, value, ...
    payload     bytea NOT NULL,
    created_at  timestamptz NOT NULL DEFAULT now(),
    due_at      timestamptz NOT NULL DEFAULT now(),
    attempts    integer NOT NULL DEFAULT 0,
    last_error  text
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX backstop_outbox_due ON backstop_outbox (destination, due_at, id);

INSERT INTO backstop_schema (version) VALUES (1);
