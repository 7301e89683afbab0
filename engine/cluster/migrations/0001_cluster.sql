-- aenv 0.1.0 made these, and kept no record that this runner reads.
-- No two leases, of any kind, ever have the same epoch.
CREATE SEQUENCE IF NOT EXISTS cluster_epochs;

-- One row. `secret` is what the roles show to each other. `address` is set once the holder is ready for calls.
CREATE TABLE IF NOT EXISTS cluster_scheduler (
    secret TEXT NOT NULL,
    epoch BIGINT NOT NULL DEFAULT 0,
    expires_at TIMESTAMPTZ NOT NULL DEFAULT '-infinity',
    address TEXT,
    admin_key TEXT
);
INSERT INTO cluster_scheduler (secret) SELECT gen_random_uuid()::text || gen_random_uuid()::text
    WHERE NOT EXISTS (SELECT 1 FROM cluster_scheduler);

-- `home` tells a restarted node from another host that was given the same name.
CREATE TABLE IF NOT EXISTS cluster_nodes (
    name TEXT PRIMARY KEY,
    home TEXT NOT NULL,
    address TEXT NOT NULL,
    record TEXT NOT NULL,
    epoch BIGINT NOT NULL,
    expires_at TIMESTAMPTZ NOT NULL,
    lost BOOLEAN NOT NULL DEFAULT false,
    leaving BOOLEAN NOT NULL DEFAULT false,
    drained BOOLEAN NOT NULL DEFAULT false
);
CREATE UNIQUE INDEX IF NOT EXISTS cluster_nodes_epoch_idx ON cluster_nodes (epoch);

-- `node_epoch` is 0 for a sandbox that is on no node. Gateways send traffic straight to those that are `running`.
CREATE TABLE IF NOT EXISTS cluster_sandboxes (
    id TEXT PRIMARY KEY,
    node_epoch BIGINT NOT NULL,
    running BOOLEAN NOT NULL,
    record TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS cluster_snapshots (id TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS cluster_volumes (id TEXT PRIMARY KEY, node TEXT NOT NULL);

-- Files of the scheduler's home, and their keys in the object store.
CREATE TABLE IF NOT EXISTS cluster_files (path TEXT PRIMARY KEY, key TEXT NOT NULL, bytes BIGINT NOT NULL);

-- The keys of the parts that nodes have put in the object store, whether or not anything still needs them.
CREATE TABLE IF NOT EXISTS cluster_parts (key TEXT PRIMARY KEY);
