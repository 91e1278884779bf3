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
/// Tells a child's words from those of the test runner.
const MARK: &str = "child says: ";

/// A part that child processes play. Define it before the test does anything else: a child runs the test up
/// to there, plays the part, and exits.
pub struct Role(&'static str);

impl Role {
    pub fn new(name: &'static str, part: impl FnOnce(Parent)) -> Self {
        if env::var(ROLE).is_ok_and(|role| role == name) {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            cap_memory(3 << 30);
            Parent.say("started");
            part(Parent);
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

/// Runs a test in a process of its own, as it measures or changes the whole process.
pub fn isolated(test: impl FnOnce()) {
    Role::new("isolated", |_| test()).spawn().finish();
}

/// Limits this process's address space.
pub fn cap_memory(bytes: u64) {
    setrlimit(Resource::As, Rlimit { current: Some(bytes), ..getrlimit(Resource::As) }).unwrap();
}

/// A child's line to its parent.
pub struct Parent;

impl Parent {
    pub fn say(&self, words: impl Display) {
        println!("{MARK}{words}");
    }

    pub fn hear<T: FromStr<Err: Debug>>(&self) -> T {
        io::stdin().lines().next().expect("the parent has gone").unwrap().parse().unwrap()
    }

    /// Calls nothing, until the parent says anything or kills this process.
    pub fn wait(&self) {
        self.hear::<String>();
    }
}

/// It is killed when it is dropped.
pub struct Child {
    process: process::Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Child {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn say(&mut self, words: impl Display) {
        writeln!(self.process.stdin.as_mut().unwrap(), "{words}").unwrap();
    }

    #[track_caller]
    pub fn hear<T: FromStr<Err: Debug>>(&mut self) -> T {
        let words = self.lines.find_map(|line| Some(line.ok()?.split_once(MARK)?.1.to_owned()));
        words.expect("the child ended without a word").parse().unwrap()
    }

    /// The last thing that it says before it ends, or nothing.
    pub fn last_words(&mut self) -> String {
        let words = self.lines.by_ref().filter_map(|line| Some(line.ok()?.split_once(MARK)?.1.to_owned()));
        words.last().unwrap_or_default()
    }

    /// Returns once the process is gone.
    pub fn kill(&mut self) {
        // Waiting would close the input, which a process that it forked may still read.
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
