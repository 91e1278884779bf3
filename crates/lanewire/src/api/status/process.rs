//! What `/proc` says of a process. It serves for a stopped one too, and for this one it cannot race with `setenv`.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
};

use super::Process;

/// The first that is set counts. Slurm's is last, as it is also set under other launchers.
const RANKS: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"];
const LAUNCHES: [&str; 4] = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "MASTER_PORT"];
const LOCAL_SIZES: [&str; 3] = ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
const MPIS: [(&str, &str); 3] =
    [("/libmpi.so.40", "open-mpi"), ("/libmpi.so.12", "mpich"), ("/libmpich.so", "mpich")];
const ROUTES: [(&str, &str); 2] = [("/liblanewire_ucp", "ucp"), ("/libfabric.so", "ofi")];

impl Process {
    /// This process, or the one with that id.
    pub fn of(pid: Option<u32>) -> Self {
        let folder = pid.map_or("self".into(), |pid| pid.to_string());
        let read = |name| {
            String::from_utf8_lossy(&fs::read(format!("/proc/{folder}/{name}")).unwrap_or_default())
                .into_owned()
        };
        let (environment, maps, stat) = (read("environ"), read("maps"), read("stat"));
        let variable =
            |name: &str| environment.split('\0').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
        let loaded =
            |known: &[(&str, &str)]| known.iter().find(|it| maps.contains(it.0)).map_or("", |it| it.1).into();
        let mut fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let (state, parent) = (fields.next(), fields.next());
        let (host, names) =
            (rustix::system::uname().nodename().to_string_lossy().into_owned(), LAUNCHES.map(variable));
        // The name of a PMIx job says it all. Otherwise a job's ranks on one host are taken to have one parent.
        let mut launch = DefaultHasher::new();
        (names, names[0].is_none().then_some((&host, parent))).hash(&mut launch);
        // `lanewire run` starts all ranks on one host.
        let is_run = fs::read(format!("/proc/{}/comm", parent.unwrap_or_default()))
            .is_ok_and(|name| name == b"lanewire\n");
        let number = |names: &[&str]| names.iter().find_map(|name| variable(name)?.trim().parse().ok());
        Self {
            local_ranks: number(if is_run { &["PMI_SIZE"] } else { &LOCAL_SIZES }),
            host,
            pid: pid.unwrap_or_else(std::process::id),
            program: read("comm").trim_end().replace(char::is_control, "\u{fffd}"),
            rank: number(&RANKS),
            launch: launch.finish(),
            mpi: loaded(&MPIS),
            route: loaded(&ROUTES),
            is_stopped: pid.is_some() && matches!(state, Some("T" | "t")),
        }
    }
}
