use std::fs;

use crate::support::{LANEWIRE, finish, lanewire, program};

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = r#"eval "$("$0" completions bash)"
        COMP_WORDS=(lanewire "$@") COMP_CWORD=$#
        _lanewire lanewire "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}""#;
    let complete = |words: &[&str]| finish(program("bash", &["-c", script, LANEWIRE]).args(words)).success();
    assert_eq!(complete(&["mpi"]), "mpi-env\n");
    assert_eq!(complete(&["fabric", "re"]), "reach\n");
    assert_eq!(complete(&["bench", "--tr"]), "--transports\n");
    assert_eq!(complete(&["bench", "tag-l"]), "tag-lat\n");
    finish(&mut lanewire("completions csh")).fails_with("possible values: bash");
}

#[test]
fn the_manual_has_a_page_for_each_command() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path().join("man/man1");
    finish(lanewire("manual --directory").arg(&directory)).success();
    let page =
        |name: &str| fs::read_to_string(directory.join(format!("{name}.1"))).unwrap().replace("\\-", "-");
    assert!(page("lanewire").contains("lanewire-bench(1)"));
    assert!(page("lanewire-bench").contains("--seconds") && page("lanewire-fabric-reach").contains("--pkey"));
    assert_eq!(finish(&mut lanewire("manual")).success().replace("\\-", "-"), page("lanewire"));
    finish(lanewire("manual --directory").arg(directory.join("lanewire.1")))
        .fails_with("cannot write the pages");
}
