//! Starting programs on loopback, and watching them under a deadline.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{
        OnceLock,
        mpsc::{Receiver, RecvTimeoutError, channel},
    },
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

pub const LANEWIRE: &str = env!("CARGO_BIN_EXE_lanewire");
pub const SECRET: &str = "a secret for tests";
const WATCHDOG: Duration = Duration::from_secs(60);

pub fn program(path: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = Command::new(path.as_ref());
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("LANEWIRE_")) {
        command.env_remove(name);
    }
    command.args(arguments).env("LANEWIRE_DEVICES", "lo").env("LANEWIRE_SECRET", SECRET);
    command.env("LANEWIRE_SITE_FILE", "/dev/null").env("LANEWIRE_USER_FILE", "/dev/null");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The command with these blank-separated arguments.
pub fn lanewire(arguments: &str) -> Command {
    program(LANEWIRE, &arguments.split_whitespace().collect::<Vec<_>>())
}

/// The examples belong to the root package, which Cargo does not build for this one's tests.
pub fn example(name: &str) -> PathBuf {
    static BUILT: OnceLock<String> = OnceLock::new();
    let messages = BUILT.get_or_init(|| {
        let mut cargo = Command::new(env!("CARGO"));
        // The build script of `ring` watches these, and all that depends on it would be compiled again.
        let is_of_package =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        for (name, _) in env::vars_os().filter(|(name, _)| is_of_package(&name.to_string_lossy())) {
            cargo.env_remove(name);
        }
        cargo.args(["build", "--examples", "--message-format=json-render-diagnostics"]);
        cargo.args((!cfg!(debug_assertions)).then_some("--release"));
        let built = cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        String::from_utf8(built.stdout).unwrap()
    });
    let is_it = |message: &Value| message["target"]["name"] == name && message["executable"].is_string();
    let artifact = json_lines(messages).into_iter().find(is_it);
    artifact.expect("no such example")["executable"].as_str().unwrap().into()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// A program that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

/// The exit code and the output of a program.
#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

fn lines_of(pipe: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = channel();
    if let Some(pipe) = pipe {
        thread::spawn(move || BufReader::new(pipe).lines().try_for_each(|line| sender.send(line.ok()?).ok()));
    }
    receiver
}

fn next_line(lines: &Receiver<String>) -> Option<String> {
    let line = lines.recv_timeout(WATCHDOG);
    assert_ne!(line, Err(RecvTimeoutError::Timeout), "a process neither prints nor ends");
    line.ok()
}

pub fn start(command: &mut Command) -> Running {
    let mut child = command.spawn().unwrap();
    Running { stdout: lines_of(child.stdout.take()), stderr: lines_of(child.stderr.take()), child }
}

pub fn finish(command: &mut Command) -> Ended {
    start(command).finish()
}

impl Running {
    pub fn line(&self) -> String {
        next_line(&self.stdout).unwrap_or_else(|| panic!("it ended: {:?}", next_line(&self.stderr)))
    }

    /// Where a `--listen` listens.
    pub fn address(&self) -> String {
        let line = next_line(&self.stderr).unwrap();
        line.strip_prefix("lanewire: listening on ").unwrap_or_else(|| panic!("{line}")).into()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn children(&self) -> Vec<Pid> {
        let listed = fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.child.id())).unwrap();
        listed.split_whitespace().map(|id| Pid::from_raw(id.parse().unwrap()).unwrap()).collect()
    }

    /// Waits for the pipes to close, which they do only once every process that inherited them has ended.
    pub fn finish(mut self) -> Ended {
        let rest = |lines| std::iter::from_fn(|| next_line(lines)).map(|line| line + "\n").collect();
        let (stdout, stderr) = (rest(&self.stdout), rest(&self.stderr));
        let deadline = Instant::now() + WATCHDOG;
        while self.child.try_wait().unwrap().is_none() {
            assert!(Instant::now() < deadline, "the process does not end");
            thread::sleep(Duration::from_millis(1));
        }
        Ended { code: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Ended {
    /// Standard output, of a program that must have succeeded.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn fails_with(self, reason: &str) -> Self {
        assert!(self.code != Some(0) && self.stderr.contains(reason), "expected {reason:?}: {self:#?}");
        assert!(!self.stderr.contains("panicked"), "{self:#?}");
        self
    }
}

pub fn sorted_lines(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}
