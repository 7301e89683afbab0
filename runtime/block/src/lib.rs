//! The block-device server: overlaybd stacks over ublk or FUSE.
