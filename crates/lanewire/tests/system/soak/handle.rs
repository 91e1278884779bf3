//! One async face for a plain worker and for the shared handle.
#![allow(unsafe_code)]

use std::{
    future::poll_fn,
    pin::Pin,
    sync::Mutex,
    task::{Context, Poll, Waker},
};

use lanewire::{Active, Endpoint, Pending, Reply, Request, Result, SharedWorker, Status, Worker};
use tokio::io::{Interest, unix::AsyncFd};

pub enum Handle {
    Plain(Box<Plain>),
    Shared(SharedWorker),
}

/// A worker in an event loop of the user's own.
pub struct Plain(Mutex<Loop>);

struct Loop {
    worker: Worker,
    /// The task that arms the worker, as it must again after every other call.
    sleeper: Option<Waker>,
    waiters: Vec<Waker>,
}

impl Plain {
    pub fn new(worker: Worker) -> Self {
        Self(Mutex::new(Loop { worker, sleeper: None, waiters: Vec::new() }))
    }

    fn with<R>(&self, call: impl FnOnce(&mut Loop) -> R) -> R {
        let mut state = self.0.lock().unwrap();
        state.sleeper.take().into_iter().for_each(Waker::wake);
        call(&mut state)
    }

    pub async fn run(&self) {
        let descriptor = self.with(|state| state.worker.descriptor().unwrap().try_clone_to_owned().unwrap());
        // SAFETY: it owns the descriptor, which so stays open.
        let descriptor = unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }.unwrap();
        let turn = |task: &mut Context<'_>| {
            let mut state = self.0.lock().unwrap();
            while !state.worker.progress().unwrap() && state.worker.arm().unwrap() {
                let Poll::Ready(ready) = descriptor.poll_read_ready(task) else {
                    state.sleeper = Some(task.waker().clone());
                    return Poll::Pending;
                };
                ready.unwrap().clear_ready();
            }
            state.waiters.drain(..).for_each(Waker::wake);
            task.waker().wake_by_ref();
            Poll::Pending
        };
        poll_fn(turn).await
    }

    async fn wait<B: Send + 'static>(&self, request: Request<B>) -> Result<(Status, B)> {
        let mut request = Some(request);
        let look = |state: &mut Loop, request: &mut Option<Request<B>>, task: &Context<'_>| {
            let Some(ended) = request.take_if(|request| state.worker.test(request)) else {
                state.waiters.push(task.waker().clone());
                return Poll::Pending;
            };
            Poll::Ready(Ok(state.worker.wait(ended)?))
        };
        poll_fn(move |task| self.with(|state| look(state, &mut request, task))).await
    }
}

/// An operation that is under way.
pub enum Started<B: Send + 'static> {
    Plain(&'static Plain, Request<B>),
    Shared(Pending<B>),
}

impl<B: Send + 'static> Started<B> {
    pub fn cancel(&self) {
        match self {
            Self::Plain(plain, request) => plain.with(|state| state.worker.cancel(request)),
            Self::Shared(pending) => pending.cancel(),
        }
    }
}

pub type Ending<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

impl<B: Send + 'static> IntoFuture for Started<B> {
    type Output = Result<(Status, B)>;
    type IntoFuture = Ending<(Status, B)>;

    fn into_future(self) -> Self::IntoFuture {
        match self {
            Self::Plain(plain, request) => Box::pin(plain.wait(request)),
            Self::Shared(pending) => Box::pin(async { Ok(pending.await?) }),
        }
    }
}

impl Handle {
    pub fn with<R>(&self, call: impl FnOnce(&mut Worker) -> Result<R>) -> Result<R> {
        match self {
            Self::Plain(plain) => plain.with(|state| call(&mut state.worker)),
            Self::Shared(shared) => shared.with(call),
        }
    }

    pub fn start<B: Send + 'static>(
        &'static self,
        buffer: B,
        start: impl FnOnce(&mut Worker, B) -> Request<B> + Send + 'static,
    ) -> Started<B> {
        match self {
            Self::Plain(plain) => Started::Plain(plain, plain.with(|state| start(&mut state.worker, buffer))),
            Self::Shared(shared) => Started::Shared(shared.start(buffer, start)),
        }
    }

    pub fn call(&'static self, to: Endpoint, active: Active<'_>, payload: Vec<u8>) -> Ending<Reply> {
        match self {
            Self::Plain(plain) => {
                let request = plain.with(|state| state.worker.start_call(to, active, payload));
                Box::pin(async { Ok(plain.wait(request).await?.1.reply) })
            }
            Self::Shared(shared) => Box::pin(shared.call(to, active, payload)),
        }
    }

    pub async fn disconnect(&self, peer: Endpoint) -> Result<()> {
        match self {
            Self::Plain(_) => self.with(|worker| worker.disconnect(peer)),
            Self::Shared(shared) => shared.disconnect(peer).await,
        }
    }
}
