//! The programs that the build script has built.

pub(crate) static ZYGOTE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/spacelet-zygote"));
pub(crate) static GUEST_INIT: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/spacelet-guest-init"));
pub(crate) static MOUNT_SERVER: &[u8] =
    include_bytes!(concat!(env!("OUT_DIR"), "/spacelet-mount-server"));
