//! Volumes: host directories, and an NFS server that shows them to microVMs.
