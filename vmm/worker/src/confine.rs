//! The parts of a jail that the zygote and a mount's server share.

use std::io;
use std::os::fd::BorrowedFd;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreatedAttr, RulesetError, RulesetStatus, Scope,
};
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, getrlimit, set_dumpable_behavior, setrlimit,
};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

/// Denies all that this kernel's Landlock knows of, except the `allowed` access beneath a folder.
/// Descriptors from the supervisor still work.
pub(crate) fn landlock(allowed: Option<(BorrowedFd<'_>, BitFlags<AccessFs>)>) -> io::Result<()> {
    let restrict =
        || {
            Ruleset::default()
                .handle_access(AccessFs::from_all(ABI::V6))?
                .handle_access(AccessNet::from_all(ABI::V6))?
                .scope(Scope::from_all(ABI::V6))?
                .create()?
                .add_rules(allowed.map(|(folder, access)| {
                    Ok::<_, RulesetError>(PathBeneath::new(folder, access))
                }))?
                .restrict_self()
        };
    match restrict().map_err(io::Error::other)?.ruleset {
        RulesetStatus::NotEnforced => Err(io::Error::other("not enabled in this kernel")),
        _ => Ok(()),
    }
}

/// Sets the soft and the hard limit to `wanted`, or as near as is allowed, and returns the value.
pub(crate) fn set_limit(resource: Resource, wanted: u64) -> rustix::io::Result<u64> {
    let value = wanted.min(getrlimit(resource).maximum.unwrap_or(u64::MAX));
    let limits = Rlimit {
        current: Some(value),
        maximum: Some(value),
    };
    setrlimit(resource, limits).map(|()| value)
}

pub(crate) fn drop_privileges() -> io::Result<()> {
    // A core dump would put a guest's memory on the host's disk.
    set_limit(Resource::Core, 0)?;
    let none = CapabilitySets {
        effective: CapabilitySet::empty(),
        permitted: CapabilitySet::empty(),
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, none)?;
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
