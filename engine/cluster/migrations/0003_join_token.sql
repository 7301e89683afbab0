-- What a node with no connection to the database shows to a gateway.
ALTER TABLE cluster_scheduler ADD COLUMN IF NOT EXISTS join_token TEXT;
