//! Root disks for sandboxes, and the cache that holds what Spacelet builds.
