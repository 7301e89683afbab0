//! The .aenv.kdl language: KDL text to a checked Spec.
