//! The overlaybd format: LSMT layers, ZFile, stacks and writable uppers.
