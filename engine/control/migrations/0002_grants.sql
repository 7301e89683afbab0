CREATE TABLE IF NOT EXISTS grants (project TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS registry_logins (project TEXT PRIMARY KEY, record TEXT NOT NULL);
-- Keeps aenv 0.1.0 from opening the database.
CREATE TABLE IF NOT EXISTS migrations (component TEXT PRIMARY KEY, version BIGINT NOT NULL);
INSERT INTO migrations VALUES ('control', 2) ON CONFLICT (component) DO UPDATE SET version = 2;
