//! The variables that make a launcher pass the route and Lanewire's settings on to other hosts.

use std::{collections::BTreeMap, env};

use anyhow::Result;
use lanewire::Context;

use super::mpi::{Family, Mpi};
use crate::exports::{self, Variables};

/// `own` are the variables that load the route's library. This process's environment counts only if the result `is_for_here`.
pub fn variables(mpi: &Mpi, own: &Variables, is_for_here: bool) -> Result<Variables> {
    let own: Vec<_> = own.iter().map(|variable| variable.name.as_str()).collect();
    Ok(match mpi.family {
        Family::OpenMpi4 => by_name(&own, is_for_here)?,
        // Unlike `mca_base_env_list`, this takes patterns and does not conflict with `-x`.
        Family::OpenMpi5 => {
            let names = [&["OMPI_*", "OPAL_*", "LANEWIRE_*", "UCX_*"], &own[..]].concat();
            vec![exports::prepended("PMIX_MCA_pmdl_ompi_include_envars", &names, ",")]
        }
        // Their launcher passes everything on.
        Family::Mpich | Family::Intel => Vec::new(),
    })
}

/// Open MPI 4 takes no patterns, and complains of a name that is not set. So every setting is listed, and those that are
/// not set are exported empty, which means their default. One that the user sets later is then passed on too.
fn by_name(own: &[&str], is_for_here: bool) -> Result<Variables> {
    let settings = Context::builder().ignore_environment().transports("self").build()?.settings();
    let present: BTreeMap<_, _> = env::vars_os()
        .filter(|_| is_for_here)
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().unwrap_or_default())))
        .collect();
    let of_ucx = present.keys().map(String::as_str).filter(|name| name.starts_with("UCX_"));
    // No MPI job needs the secret, and the list may end up on a command line.
    let settings =
        settings.iter().map(|setting| setting.name.as_str()).filter(|&name| name != "LANEWIRE_SECRET");
    let settings: Vec<_> =
        settings.chain(["LANEWIRE_LOG", "LANEWIRE_SITE_FILE", "LANEWIRE_USER_FILE"]).collect();
    let mut variables: Variables = settings.iter().map(|name| exports::declared(name)).collect();
    let names = own.iter().copied().chain(settings).chain(of_ucx);
    // Open MPI 4 garbles a value with an equals sign, such as a filter for the log, unless the list itself holds it.
    let entry = |name: &str| match present.get(name) {
        Some(value) if value.contains('=') => format!("{name}={value}"),
        _ => name.into(),
    };
    let entries: Vec<_> = names.map(entry).collect();
    let names: Vec<_> = entries.iter().map(String::as_str).collect();
    // The internal list is that of a tuning file's `-x`. It allows `-x` beside it, but not the public list.
    let public = "OMPI_MCA_mca_base_env_list";
    let list = if present.contains_key(public) { public } else { "OMPI_MCA_mca_base_env_list_internal" };
    variables.push(exports::prepended(list, &names, ";"));
    Ok(variables)
}
