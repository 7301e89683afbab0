CREATE TABLE upstream_secrets (project TEXT PRIMARY KEY, record TEXT NOT NULL);
