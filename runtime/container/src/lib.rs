//! The container backend: namespaces, overlayfs and CRIU.
