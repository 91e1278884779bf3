//! Which launcher started this process.
//!
//! Launchers can be nested, as in `srun torchrun` or `mpirun lanewire run`, and the outer one's variables
//! stay set. The innermost launcher is the one whose variables were set last, which means that the fewest
//! ancestor processes have them.

use std::{env, ffi::OsString, fs, iter, os::unix::ffi::OsStrExt};

/// Far more than any real chain of launchers and shells.
const MOST_ANCESTORS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LauncherKind {
    Torchrun,
    Pmi,
    Pmix,
    /// The variables of `torch.distributed`, set by a script or a cluster operator and not by `torchrun`.
    TorchVariables,
    PmiPort,
    Srun,
    /// A launcher that sets PMI's rank and size variables, but provides no socket.
    Other,
}

/// The variables that identify each kind. If several kinds were set by the same process, the first in this
/// list wins.
const IDENTIFYING_VARIABLES: [(LauncherKind, &[&str]); 7] = [
    (LauncherKind::Torchrun, &["TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "MASTER_PORT"]),
    (LauncherKind::Pmi, &["PMI_FD", "PMI_RANK", "PMI_SIZE"]),
    (LauncherKind::Pmix, &["PMIX_NAMESPACE", "PMIX_RANK"]),
    (LauncherKind::TorchVariables, &["RANK", "WORLD_SIZE"]),
    (LauncherKind::PmiPort, &["PMI_PORT", "PMI_ID"]),
    // A batch script has the job's variables, but not a step's.
    (LauncherKind::Srun, &["SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID", "SLURM_PROCID"]),
    (LauncherKind::Other, &["PMI_RANK", "PMI_SIZE"]),
];

pub fn innermost() -> Option<LauncherKind> {
    let environments = ancestors().map_while(|process| fs::read(format!("/proc/{process}/environ")).ok());
    choose(|name| env::var_os(name), environments)
}

/// The ids of the parent, its parent and so on, as far as `/proc` tells.
pub fn ancestors() -> impl Iterator<Item = String> {
    let parent_of = |process: &String| {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().to_owned())
    };
    iter::successors(Some("self".to_owned()), parent_of).skip(1).take(MOST_ANCESTORS)
}

fn choose(
    own: impl Fn(&str) -> Option<OsString>,
    mut ancestors: impl Iterator<Item = Vec<u8>>,
) -> Option<LauncherKind> {
    let entry = |name: &&str| {
        let value = own(name).filter(|value| !value.is_empty())?;
        Some([name.as_bytes(), b"=", value.as_bytes()].concat())
    };
    let entries = |&(kind, names): &(LauncherKind, &[&str])| {
        Some((kind, names.iter().map(entry).collect::<Option<_>>()?))
    };
    let present: Vec<(LauncherKind, Vec<Vec<u8>>)> =
        IDENTIFYING_VARIABLES.iter().filter_map(entries).collect();
    let first = present.first()?.0;
    let newest = |environment: Vec<u8>| {
        let has = |entry: &Vec<u8>| environment.split(|&byte| byte == 0).any(|theirs| theirs == entry);
        present.iter().find(|(_, entries)| !entries.iter().all(has)).map(|&(kind, _)| kind)
    };
    Some(ancestors.find_map(newest).unwrap_or(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PMI: &str = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=2";
    const PMIX: &str = "PMIX_NAMESPACE=job PMIX_RANK=0";
    const TORCH: &str = "RANK=0 WORLD_SIZE=2 MASTER_PORT=29500";
    const TORCHRUN: &str = "RANK=0 WORLD_SIZE=2 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none";
    const SRUN: &str = "SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0 SLURM_PROCID=0";

    /// Each process adds its variables to those of the one before. The last is this one.
    fn chosen(chain: &[&str]) -> Option<LauncherKind> {
        let own = chain.join(" ");
        let value = |name: &str| {
            Some(own.rsplit(' ').find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))?.into())
        };
        let ancestors =
            (0..chain.len()).rev().map(|depth| chain[..depth].join(" ").replace(' ', "\0").into_bytes());
        choose(value, ancestors)
    }

    #[test]
    fn the_inner_launcher_counts_also_through_a_shell() {
        let kinds = [
            (PMI, LauncherKind::Pmi),
            (PMIX, LauncherKind::Pmix),
            (TORCH, LauncherKind::TorchVariables),
            (SRUN, LauncherKind::Srun),
        ];
        for ((outer, _), (inner, kind)) in kinds.iter().flat_map(|outer| kinds.map(|inner| (outer, inner))) {
            assert_eq!(chosen(&[outer, inner]), Some(kind));
            assert_eq!(chosen(&[outer, "A=1", inner, "B=2"]), Some(kind));
        }
        assert_eq!(chosen(&[PMI, TORCHRUN]), Some(LauncherKind::Torchrun));
        assert_eq!(chosen(&[TORCHRUN, PMIX]), Some(LauncherKind::Pmix));
    }

    #[test]
    fn a_launcher_with_several_sets_is_taken_by_its_exchange() {
        assert_eq!(chosen(&[&format!("{SRUN} {PMI}")]), Some(LauncherKind::Pmi));
        assert_eq!(chosen(&[&format!("{SRUN} {TORCH} {PMIX}")]), Some(LauncherKind::Pmix));
        assert_eq!(chosen(&[&format!("{SRUN} {TORCH}")]), Some(LauncherKind::TorchVariables));
    }

    #[test]
    fn a_batch_script_and_emptied_variables_show_no_launcher() {
        assert_eq!(chosen(&["SLURM_NTASKS=4 SLURM_PROCID=0"]), None);
        assert_eq!(chosen(&[TORCH, "RANK="]), None);
    }
}
