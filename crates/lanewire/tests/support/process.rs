//! Real child processes. A child is the test binary, run again for the same test.

use std::{
    env,
    fmt::{Debug, Display},
    io::{self, BufRead, BufReader, Lines, Read, Write},
    process::{self, ChildStdout, Command, Stdio},
    str::FromStr,
    thread,
};

use rustix::process::{
    Pid, Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, set_parent_process_death_signal,
    setrlimit, waitpid,
};

const ROLE: &str = "TEST_CHILD_ROLE";
/// The prefix that tells a child's messages from the test runner's output.
const PREFIX: &str = "child says: ";

/// Code for a child process to run. Define it before the test does anything else: the child runs the test up
/// to that point, runs the role's closure, and exits.
pub struct Role(&'static str);

impl Role {
    pub fn new(name: &'static str, body: impl FnOnce(Parent)) -> Self {
        if env::var(ROLE).is_ok_and(|role| role == name) {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            cap_memory(3 << 30);
            Parent.say("started");
            body(Parent);
            process::exit(0);
        }
        Self(name)
    }

    pub fn spawn(&self) -> Child {
        self.spawn_with(|_| ())
    }

    pub fn spawn_with(&self, prepare: impl FnOnce(&mut Command)) -> Child {
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .args(["--exact", thread::current().name().unwrap(), "--nocapture", "--include-ignored"])
            .env(ROLE, self.0);
        prepare(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
        let mut process = command.spawn().unwrap();
        let mut child = Child { lines: BufReader::new(process.stdout.take().unwrap()).lines(), process };
        assert_eq!(child.hear::<String>(), "started");
        child
    }
}

/// Runs a test in a process of its own, for a test that measures or changes the whole process.
pub fn isolated(test: impl FnOnce()) {
    Role::new("isolated", |_| test()).spawn().finish();
}

/// Limits this process's address space.
pub fn cap_memory(bytes: u64) {
    setrlimit(Resource::As, Rlimit { current: Some(bytes), ..getrlimit(Resource::As) }).unwrap();
}

/// A child's connection to its parent, through its standard input and output.
pub struct Parent;

impl Parent {
    /// Sends the parent a line.
    pub fn say(&self, message: impl Display) {
        println!("{PREFIX}{message}");
    }

    /// Reads and parses the parent's next line.
    pub fn hear<T: FromStr<Err: Debug>>(&self) -> T {
        io::stdin().lines().next().expect("the parent has gone").unwrap().parse().unwrap()
    }

    /// Blocks without calling the library, until the parent sends a line or kills this process.
    pub fn wait(&self) {
        self.hear::<String>();
    }
}

/// A child process, which is killed when this is dropped.
pub struct Child {
    process: process::Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Child {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn say(&mut self, message: impl Display) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{message}").unwrap();
    }

    #[track_caller]
    pub fn hear<T: FromStr<Err: Debug>>(&mut self) -> T {
        let message = self.lines.find_map(|line| Some(line.ok()?.split_once(PREFIX)?.1.to_owned()));
        message.expect("the child ended without a word").parse().unwrap()
    }

    /// Reads until the child exits, and returns the last line that it sent, or an empty string.
    pub fn last_words(&mut self) -> String {
        let message =
            self.lines.by_ref().filter_map(|line| Some(line.ok()?.split_once(PREFIX)?.1.to_owned()));
        message.last().unwrap_or_default()
    }

    /// Returns once the process is gone.
    pub fn kill(&mut self) {
        // `wait` would close the child's standard input, which a process that it forked may still read.
        let input = self.process.stdin.take();
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.process.stdin = input;
    }

    /// Returns once all its threads have stopped.
    pub fn stop(&self) {
        let pid = Pid::from_child(&self.process);
        kill_process(pid, Signal::STOP).unwrap();
        assert!(
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap().is_some_and(|(_, status)| status.stopped())
        );
    }

    pub fn resume(&self) {
        kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// Waits for the child to succeed, and gives what it wrote on standard error.
    #[track_caller]
    pub fn finish(mut self) -> String {
        let errors = self.read_errors();
        let status = self.process.wait().unwrap();
        assert!(status.success(), "the child ended with {status}:\n{errors}");
        errors
    }

    fn read_errors(&mut self) -> String {
        let mut errors = String::new();
        let _ = self.process.stderr.take().map(|mut pipe| pipe.read_to_string(&mut errors));
        errors
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
        self.process.stdin = None;
        if thread::panicking() {
            eprint!("{}", self.read_errors());
        }
    }
}
