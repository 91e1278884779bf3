//! A worker's connections, losses and lane changes, as an iterator.

use pyo3::{PyTraverseError, PyVisit, prelude::*};

use crate::{
    arguments,
    calls::call_package,
    endpoint::Endpoint,
    error::{Result, exception_of},
    methods::methods,
    outcome,
    request::run,
    values::LaneChange,
    worker::Worker,
};

/// A worker's `PeerEvent`s, in order. Iterate it with `for` or `async for`, which ends when the worker closes.
///
/// A task that is cancelled loses no event. `LimitError` stands for events that were dropped, as 65,536 were unread.
#[pyclass(module = "lanewire", frozen)]
pub struct PeerEvents {
    worker: Py<Worker>,
    events: lanewire::PeerEvents,
}

impl PeerEvents {
    pub fn new(worker: &Bound<'_, Worker>, events: lanewire::PeerEvents) -> Self {
        Self { worker: worker.clone().unbind(), events }
    }
}

methods! {
    impl PeerEvents {
        /// Takes the oldest event, or gives None. It makes no progress.
        fn try_next(&self) -> Result<Option<PeerEvent>> {
            Ok(self.events.try_next()?.map(PeerEvent))
        }

        fn __iter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
            call_package!(slf.py(), _events.iterate(slf))
        }

        fn __aiter__(slf: Py<Self>) -> Py<Self> {
            slf
        }

        fn __anext__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
            call_package!(slf.py(), _events.next_event(&slf.get().worker, slf))
        }

        fn __traverse__(&self, visit: PyVisit<'_>) -> std::result::Result<(), PyTraverseError> {
            visit.call(&self.worker)
        }
    }

    /// Waits until there is an event for `try_next`.
    #[pyo3(signature = (*, timeout=None))]
    fn wait, start_wait(slf: &Bound<'_, Self>, timeout: Option<f64>) = |mode| {
        let (Self { worker, events }, timeout) = (slf.get(), arguments::timeout(timeout)?);
        run(worker.bind(slf.py()), mode, outcome::nothing, |worker| worker.start_wait_event(events, timeout))
    }
}

/// Something that has happened to a peer's connection. One "closed" or one "lost" follows each "connected".
#[pyclass(module = "lanewire", frozen)]
pub struct PeerEvent(lanewire::PeerEvent);

methods! {
    impl PeerEvent {
        fn __repr__(&self) -> String {
            format!("PeerEvent(kind={:?}, peer={:?})", self.kind(), self.0.peer())
        }
    }

    getters {
        /// "connected", "closed", "lost" or "lane".
        fn kind(&self) -> &'static str = match self.0 {
            lanewire::PeerEvent::Connected(_) => "connected",
            lanewire::PeerEvent::Closed(_) => "closed",
            lanewire::PeerEvent::Lost(..) => "lost",
            _ => "lane",
        };
        /// The peer that it concerns.
        fn peer(&self) -> Endpoint = Endpoint::of(self.0.peer());
        /// Why the peer is lost or could not be reached, if the kind is "lost".
        fn error<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> = match &self.0 {
            lanewire::PeerEvent::Lost(_, error) => exception_of(py, error).map(Some),
            _ => Ok(None),
        };
        /// What has changed, if the kind is "lane".
        fn lane_change(&self) -> Option<LaneChange> = match &self.0 {
            lanewire::PeerEvent::Lane(change) => Some(LaneChange(change.clone())),
            _ => None,
        };
    }
}
