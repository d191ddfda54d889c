//! Builds seccomp filters.

use libc::{c_int, c_long};
use seccompiler::SeccompCmpOp::Eq;
use seccompiler::{
    BpfProgram, Result, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

/// System calls, each with the rules of which one must match. A call with none always matches.
pub(crate) type Rules = Vec<(c_long, Vec<SeccompRule>)>;

fn condition(argument: u8, operator: SeccompCmpOp, value: u64) -> Result<SeccompCondition> {
    Ok(SeccompCondition::new(
        argument,
        SeccompCmpArgLen::Dword,
        operator,
        value,
    )?)
}

pub(crate) fn rule(argument: u8, operator: SeccompCmpOp, value: u64) -> Result<SeccompRule> {
    Ok(SeccompRule::new(vec![condition(
        argument, operator, value,
    )?])?)
}

/// Matches a call by its first two arguments.
pub(crate) fn first_two_equal([first, second]: [c_int; 2]) -> Result<Vec<SeccompRule>> {
    let conditions = vec![
        condition(0, Eq, first as u64)?,
        condition(1, Eq, second as u64)?,
    ];
    Ok(vec![SeccompRule::new(conditions)?])
}

pub(crate) fn one_of(
    argument: u8,
    values: impl IntoIterator<Item = u64>,
) -> Result<Vec<SeccompRule>> {
    values
        .into_iter()
        .map(|value| rule(argument, Eq, value))
        .collect()
}

pub(crate) fn compile(
    rules: Rules,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram> {
    let architecture = std::env::consts::ARCH.try_into()?;
    let filter = SeccompFilter::new(
        rules.into_iter().collect(),
        otherwise,
        on_match,
        architecture,
    )?;
    Ok(filter.try_into()?)
}
