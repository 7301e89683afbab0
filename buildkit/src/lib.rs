//! A BuildKit client: Dockerfile and context in, OCI image out.
