use std::{
    io::Write,
    process::{Command, Stdio},
};

use rustix::process::Signal;

use crate::support::{LANEWIRE, SECRET, example, finish, lanewire, program, sorted_lines, start};

/// A job of shell scripts. Those that sleep do so for longer than the watchdog waits.
fn job(ranks: usize, script: &str) -> Command {
    program(LANEWIRE, &["run", "-n", &ranks.to_string(), "sh", "-c", script])
}

#[test]
fn programs_that_never_join_get_their_rank_and_arguments() {
    let text = finish(job(3, r#"echo "$PMI_RANK/$PMI_SIZE $0 $1""#).args(["-n", "--help me"])).success();
    assert_eq!(sorted_lines(&text), ["0/3 -n --help me", "1/3 -n --help me", "2/3 -n --help me"]);
    assert_eq!(finish(&mut lanewire("run -n 1 echo -n 5")).success(), "5\n");
}

#[test]
fn each_job_has_a_fresh_secret() {
    let secrets = [(); 2].map(|()| finish(&mut job(2, "echo $LANEWIRE_SECRET")).success());
    let [first, second] = secrets.each_ref().map(|text| sorted_lines(text));
    assert!(first[0] == first[1] && first[0] != second[0] && first[0] != SECRET && first[0].len() >= 32);
}

#[test]
fn only_rank_0_gets_standard_input() {
    let mut running = start(job(3, r#"read line; echo "$PMI_RANK:$line""#).stdin(Stdio::piped()));
    running.child.stdin.take().unwrap().write_all(b"a\nb\nc\n").unwrap();
    assert_eq!(sorted_lines(&running.finish().success()), ["0:a", "1:", "2:"]);
}

#[test]
fn a_failing_rank_is_named_and_the_others_end_with_their_children() {
    let ended = finish(&mut job(3, "[ $PMI_RANK = 2 ] && exit 7; sleep 100; true"));
    assert_eq!(ended.fails_with("rank 2 exited with status 7").code, Some(7));
    let ended = finish(&mut job(3, "[ $PMI_RANK = 1 ] && kill -9 $$; sleep 100; true"));
    assert_eq!(ended.fails_with("rank 1 was killed by signal 9 (SIGKILL)").code, Some(137));
}

#[test]
fn with_keep_going_the_others_outlive_a_failed_rank() {
    let run = |script| program(LANEWIRE, &["run", "--keep-going", "-n", "3", "sh", "-c", script]);
    let ended = finish(&mut run("[ $PMI_RANK = 1 ] && kill -9 $$; sleep 0.3; echo $PMI_RANK"));
    assert!(
        ended.stderr.contains("rank 1 was killed by signal 9 (SIGKILL); the others go on"),
        "{}",
        ended.stderr
    );
    assert_eq!((ended.code, sorted_lines(&ended.stdout)), (Some(0), vec!["0", "2"]));
    assert_eq!(finish(&mut run("exit 7")).fails_with("rank 2 exited with status 7").code, Some(7));
}

#[test]
fn a_rank_that_ignores_the_request_to_end_is_killed() {
    let script = "trap '' TERM; echo ready; [ $PMI_RANK = 0 ] && read line; [ $PMI_RANK = 1 ] && sleep 100";
    let mut running = start(job(2, script).stdin(Stdio::piped()));
    assert_eq!([running.line(), running.line()], ["ready", "ready"]);
    drop(running.child.stdin.take());
    running.finish().fails_with("rank 0 exited with status 1");
}

#[test]
fn a_rank_that_exits_without_joining_fails_the_barrier() {
    let mut command = job(3, r#"[ $PMI_RANK = 1 ] || exec "$0""#);
    finish(command.arg(example("ring"))).fails_with("rank 1 exited without joining");
}

#[test]
fn a_rank_may_run_one_program_after_another() {
    assert_eq!(finish(job(3, r#""$0" && "$0""#).arg(example("ring"))).success().lines().count(), 6);
}

#[test]
fn ranks_do_not_outlive_the_launcher() {
    for (signal, code) in [(Signal::INT, Some(130)), (Signal::TERM, Some(143)), (Signal::KILL, None)] {
        let running = start(&mut job(2, "echo ready; exec sleep 100"));
        assert_eq!([running.line(), running.line()], ["ready", "ready"]);
        running.signal(signal);
        assert_eq!(running.finish().code, code);
    }
}

#[test]
fn bad_requests_get_errors() {
    let script = r#"for line in 'cmd=get kvsname=a key=b' cmd=put nonsense; do
        echo "$line" >&$PMI_FD; read answer <&$PMI_FD; echo "$answer"; done"#;
    let text = finish(&mut program(LANEWIRE, &["run", "-n", "1", "bash", "-c", script])).success();
    assert_eq!(text.lines().filter(|line| line.contains(" rc=1 msg=")).count(), 3, "{text}");
}

#[test]
fn what_cannot_start_is_refused_clearly() {
    finish(&mut lanewire("run -n 0 true")).fails_with("at least 1 rank");
    finish(&mut lanewire("run -n 65537 ./no-such-program")).fails_with("at most 65536 ranks");
    finish(&mut lanewire("run -n 2")).fails_with("PROGRAM");
    let ended = finish(&mut lanewire("run -n 2 ./no-such-program"));
    assert_eq!(ended.fails_with("cannot start `./no-such-program`").code, Some(127));
    let limited =
        |limit| program("sh", &["-c", r#"ulimit $1 64; exec "$0" run -n 100 true"#, LANEWIRE, limit]);
    finish(&mut limited("-n")).fails_with("100 ranks need 116 file descriptors, but the limit is 64");
    finish(&mut limited("-Sn")).success();
}
