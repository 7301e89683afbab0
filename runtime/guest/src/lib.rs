//! The host's side of envd: a link that survives captures, and a typed client.
