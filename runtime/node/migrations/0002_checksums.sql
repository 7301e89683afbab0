CREATE TABLE IF NOT EXISTS checksums (id TEXT PRIMARY KEY, record TEXT NOT NULL);
-- Keeps aenv 0.1.0 from opening the journal.
PRAGMA user_version = 2;
