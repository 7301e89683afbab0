-- `cluster_parts` now has layers too. One that was published is never deleted, as other hosts may be reading it.
ALTER TABLE cluster_parts ADD COLUMN published BOOLEAN NOT NULL DEFAULT false;
