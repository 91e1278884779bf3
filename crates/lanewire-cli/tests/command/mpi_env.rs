//! `lanewire mpi-env`, with stand-ins that answer as each MPI's programs do.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::{Ended, LANEWIRE, finish, json_lines, program};

const OPEN_MPI: (&str, &str) = ("mpirun", "mpirun (Open MPI) 5.0.11");
const MPICH: (&str, &str) = ("mpiexec", "HYDRA build details:");

/// A directory with the libraries' files, and programs that each print a text.
fn installation(name: &str, programs: &[(&str, &str)]) -> PathBuf {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR")).canonicalize().unwrap();
    let directory = scratch.join("mpi-env").join(name);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    for library in ["liblanewire_fi.so", "liblanewire_ucp.so"] {
        fs::write(directory.join(library), "").unwrap();
    }
    for (name, answer) in programs {
        // A script that this process had just written could be refused as busy, while another test forks.
        symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/command/answer.sh"), directory.join(name))
            .unwrap();
        fs::write(directory.join(format!("{name}.answer")), format!("{answer}\n")).unwrap();
    }
    directory
}

fn within(directory: &Path, mut command: Command) -> Ended {
    finish(command.arg(directory).env("PATH", directory).env("FI_PROVIDER_PATH", "/elsewhere"))
}

fn mpi_env(directory: &Path) -> Ended {
    within(directory, program(LANEWIRE, &["mpi-env", "--json", "--provider"]))
}

#[test]
fn a_shell_gets_the_directory_as_it_is_and_only_once() {
    let directory = installation("it's a `name` $HOME", &[MPICH]);
    let script = r#"for _ in 1 2; do eval "$("$0" mpi-env --route ofi --provider "$1")"; done
        printf '%s\n' "$FI_PROVIDER_PATH" "$MPIR_CVAR_CH4_NETMOD ${MPIR_CVAR_NOLOCAL-unset}""#;
    let printed = within(&directory, program("/bin/sh", &["-c", script, LANEWIRE])).success();
    assert_eq!(printed, format!("{}:/elsewhere\nofi unset\n", directory.display()));
}

#[test]
fn open_mpi_gets_the_components_that_it_has() {
    for (components, btl) in [("mca:mtl:ofi: mca:btl:ofi:", Some("self,ofi")), ("mca:mtl:ofi:", None)] {
        let printed = mpi_env(&installation("open-mpi", &[OPEN_MPI, ("ompi_info", components)])).success();
        let variables = &json_lines(&printed)[0];
        assert!(variables["FI_PROVIDER"] == "lanewire" && variables["OMPI_MCA_mtl"] == "ofi", "{variables}");
        assert_eq!(variables["OMPI_MCA_btl"].as_str(), btl);
        assert_eq!(
            variables["PMIX_MCA_pmdl_ompi_include_envars"],
            "OMPI_*,OPAL_*,LANEWIRE_*,UCX_*,FI_PROVIDER_PATH,FI_PROVIDER"
        );
    }
}

#[test]
fn the_ucp_route_is_the_default_where_the_mpi_has_ucx() {
    let on_ucp = |directory: &Path| {
        within(directory, program(LANEWIRE, &["mpi-env", "--route=ucp", "--json", "--provider"]))
    };
    for (programs, name) in [
        ([OPEN_MPI, ("ompi_info", "mca:pml:ucx: mca:mtl:ofi:")], "OMPI_MCA_pml"),
        ([MPICH, ("mpichversion", "MPICH Device: ch4:ofi,ucx")], "MPIR_CVAR_CH4_NETMOD"),
    ] {
        let directory = installation("ucp", &programs);
        let variables = &json_lines(&mpi_env(&directory).success())[0];
        assert_eq!(variables["LD_PRELOAD"].as_str(), directory.join("liblanewire_ucp.so").to_str());
        assert_eq!(variables[name], "ucx");
    }
    on_ucp(&installation("ucp", &[OPEN_MPI, ("ompi_info", "mca:mtl:ofi:")])).fails_with("without UCX");
}

#[test]
fn a_library_that_could_not_be_preloaded_is_refused() {
    for name in ["a b", "c:d", "$LIB"] {
        within(&installation(name, &[]), program(LANEWIRE, &["ucx-env", "--provider"]))
            .fails_with("LD_PRELOAD cannot name");
    }
}

#[test]
fn an_mpi_that_would_not_use_the_provider_is_refused() {
    let cases: [(&[_], _); 5] = [
        (&[], "no mpirun or mpiexec"),
        (&[("mpirun", "Another MPI 1.0")], "\"Another MPI 1.0\""),
        (&[OPEN_MPI, ("ompi_info", "mca:pml:ob1:")], "without libfabric"),
        (&[MPICH, ("mpichversion", "MPICH Device:    ch3:nemesis")], "without UCX"),
        (&[MPICH, ("mpichversion", "MPICH Device:    ch4:ofi:cxi")], "provider cxi alone"),
    ];
    for (programs, reason) in cases {
        assert_eq!(mpi_env(&installation("refused", programs)).fails_with(reason).stdout, "");
    }
}

#[test]
fn a_refusal_fails_the_shells_eval() {
    let script = r#"eval "$("$0" mpi-env --provider "$1")""#;
    within(&installation("eval", &[]), program("/bin/sh", &["-c", script, LANEWIRE])).fails_with("no mpirun");
}

#[test]
fn a_provider_that_libfabric_could_not_find_is_refused() {
    let directory = installation("missing", &[MPICH]);
    let mut with_colon = program(LANEWIRE, &["mpi-env", "--provider"]);
    finish(with_colon.arg(installation("a:b", &[])).env("PATH", &directory))
        .fails_with("FI_PROVIDER_PATH cannot name");
    fs::remove_file(directory.join("liblanewire_ucp.so")).unwrap();
    assert_eq!(json_lines(&mpi_env(&directory).success())[0]["FI_PROVIDER"], "lanewire");
    fs::remove_file(directory.join("liblanewire_fi.so")).unwrap();
    mpi_env(&directory).fails_with("lanewire install-provider");
}

#[test]
fn the_provider_is_not_built_from_or_for_a_wrong_place() {
    let directory = installation("install", &[]);
    finish(program(LANEWIRE, &["install-provider", "--source"]).arg(&directory))
        .fails_with("has no Cargo.toml");
    let mut misplaced = program(LANEWIRE, &["install-provider", "--source", env!("CARGO_MANIFEST_DIR")]);
    finish(misplaced.arg("--directory").arg(directory.join("liblanewire_fi.so")))
        .fails_with("cannot write into");
}
