CREATE TABLE grants (project TEXT PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE registry_logins (project TEXT PRIMARY KEY, record TEXT NOT NULL);
