//! A plain executor, tokio, and shared workers that either of them drives.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use lanewire::{Driver, Endpoint, Inbox, SharedWorker, Worker};
use tokio::runtime::{Builder, Runtime};

use crate::support::{MIB, STEP_TIMEOUT, Settings, Transport, eventually};

/// Makes a test of each async function, which takes a [`Rig`], for each transport and way to drive.
macro_rules! on_every_rig {
    ($($behaviour:ident),* $(,)?) => { $(
        mod $behaviour {
            on_every_rig!(@tests $behaviour:
                shm_thread SHM Thread, shm_plain SHM Plain, shm_tokio SHM Tokio, shm_tokio_pool SHM TokioPool,
                tcp_thread TCP Thread, tcp_plain TCP Plain, tcp_tokio TCP Tokio, tcp_tokio_pool TCP TokioPool);
        }
    )* };
    (@tests $behaviour:ident: $($test:ident $transport:ident $drive:ident),*) => {
        fn boxed(rig: crate::rig::Rig) -> crate::rig::Test {
            Box::pin(super::$behaviour(rig))
        }
        $(#[test]
        fn $test() {
            crate::rig::Rig { transport: crate::support::Transport::$transport, drive: crate::rig::Drive::$drive }
                .run(boxed);
        })*
    };
}

/// Being `Send`, it shows that all the futures in it are.
pub type Test = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone, Copy, PartialEq)]
pub enum Drive {
    /// A progress thread, and a plain executor for the futures.
    Thread,
    /// The driver is a future on a plain executor too.
    Plain,
    /// All on one tokio thread.
    Tokio,
    TokioPool,
}

#[derive(Clone, Copy)]
pub struct Rig {
    pub transport: Transport,
    pub drive: Drive,
}

pub struct Pair {
    pub near: SharedWorker,
    pub far: SharedWorker,
    pub to_far: Endpoint,
    pub to_near: Endpoint,
}

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

impl Rig {
    pub fn run(self, test: fn(Self) -> Test) {
        crate::support::watched(move || self.block_on(test(self)));
    }

    pub fn block_on(self, test: Test) {
        let runtime = match self.drive {
            Drive::Thread | Drive::Plain => return block_on(test),
            Drive::Tokio => runtime(),
            Drive::TokioPool => Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap(),
        };
        runtime.block_on(test);
    }

    pub fn drive(self, driver: Driver) {
        match self.drive {
            Drive::Thread => driver.spawn_thread().unwrap(),
            Drive::Plain => drop(thread::spawn(|| block_on(driver))),
            Drive::Tokio | Drive::TokioPool => drop(tokio::spawn(driver.on_tokio())),
        }
    }

    pub fn share(self, worker: Worker) -> SharedWorker {
        let (shared, driver) = worker.share().unwrap();
        self.drive(driver);
        shared
    }

    pub async fn pair(self) -> Pair {
        self.pair_with(&[]).await
    }

    pub async fn pair_with(self, settings: Settings<'_>) -> Pair {
        let [near, far] = [(); 2].map(|()| self.share(self.transport.worker_with(settings)));
        let to_far = near.connect(&far.address()).unwrap();
        near.wait_connected(to_far).await.unwrap();
        self.assert_used_by(&near);
        Pair { to_near: far.connect(&near.address()).unwrap(), to_far, near, far }
    }

    pub fn assert_used_by(self, shared: &SharedWorker) {
        let check = |worker: &mut Worker| {
            self.transport.assert_used_by(worker);
            Ok(())
        };
        shared.with(check).unwrap();
    }

    /// Runs a task beside the test: on tokio, or on a thread of its own.
    pub fn spawn(self, task: impl Future<Output = ()> + Send + 'static) -> Test {
        self.spawn_boxed(Box::pin(task))
    }

    fn spawn_boxed(self, task: Test) -> Test {
        if matches!(self.drive, Drive::Thread | Drive::Plain) {
            let thread = thread::spawn(|| block_on(task));
            return Box::pin(async { thread.join().unwrap() });
        }
        let task = tokio::spawn(task);
        Box::pin(async { task.await.unwrap() })
    }

    /// Lets time pass, in which the drivers run.
    pub async fn pause(self, time: Duration) {
        match self.drive {
            Drive::Thread | Drive::Plain => thread::sleep(time),
            Drive::Tokio | Drive::TokioPool => tokio::time::sleep(time).await,
        }
    }

    pub async fn until(self, mut condition: impl FnMut() -> bool) {
        let start = Instant::now();
        while !condition() {
            assert!(start.elapsed() < STEP_TIMEOUT, "the condition did not hold within {STEP_TIMEOUT:?}");
            self.pause(Duration::from_millis(1)).await;
        }
    }
}

/// A waker that counts its uses.
pub struct Wakes(AtomicUsize, Thread);

impl Wakes {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(AtomicUsize::new(0), thread::current()))
    }

    pub fn count(&self) -> usize {
        self.0.load(SeqCst)
    }

    /// Polls a future until it really waits, and has not just yielded. The count then starts at 0.
    #[track_caller]
    pub fn park<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) {
        eventually(|| {
            self.0.store(0, SeqCst);
            assert!(Pin::new(&mut *future).poll(&mut Context::from_waker(&self.clone().into())).is_pending());
            self.count() == 0
        });
    }
}

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
        self.1.unpark();
    }
}

/// It polls only after a wake, so one that is lost is a hang.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, wakes) = (pin!(future), Wakes::new());
    let waker = Waker::from(wakes.clone());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        while wakes.0.swap(0, SeqCst) == 0 {
            thread::park();
        }
    }
}

/// Polls a future so many times, with other tasks' turns between, and drops it if it has not ended by then.
pub async fn within_polls<T>(mut polls: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|task| {
        let Some(left) = polls.checked_sub(1) else { return Poll::Ready(None) };
        polls = left;
        task.waker().wake_by_ref();
        future.as_mut().poll(task).map(Some)
    })
    .await
}

/// Uses up a budget of 1 MiB at `far`, which then holds back `near`'s active messages until the inbox is read or dropped.
pub async fn fill_inboxes(pair: &Pair, handler: u16) -> Inbox {
    let inbox = pair.far.serve(handler).unwrap();
    pair.near.send_active(pair.to_far, handler, vec![0u8; 2 * MIB]).await.unwrap();
    inbox
}

/// Answers each call with its own arguments and payload, until the worker closes.
pub fn echo(shared: &SharedWorker, handler: u16) -> Test {
    let inbox = shared.serve(handler).unwrap();
    Box::pin(async move {
        while let Ok(call) = inbox.recv().await {
            // The caller may have gone.
            let _ = call.reply(call.args(), call.payload());
        }
    })
}
