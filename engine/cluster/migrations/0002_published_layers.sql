-- `cluster_parts` now has layers too. One that was published is never deleted, as other hosts may be reading it.
ALTER TABLE cluster_parts ADD COLUMN IF NOT EXISTS published BOOLEAN NOT NULL DEFAULT false;
-- Keeps aenv 0.1.0 from opening the database.
CREATE TABLE IF NOT EXISTS migrations (component TEXT PRIMARY KEY, version BIGINT NOT NULL);
INSERT INTO migrations VALUES ('cluster', 2) ON CONFLICT (component) DO UPDATE SET version = 2;
