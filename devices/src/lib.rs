//! virtio-mmio, block, vsock and serial devices over guest memory.
