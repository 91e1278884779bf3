//! A store of `torch.distributed`, or any object with its `set`, `get` and `check`.

use std::error::Error;

use lanewire::KeyValueStore;
use pyo3::{prelude::*, types::PyBytes};

use crate::calls::call;

pub struct Store {
    object: Py<PyAny>,
    /// What a call has raised, or a signal's handler.
    pub raised: Option<PyErr>,
}

impl Store {
    pub fn new(object: Py<PyAny>) -> Self {
        Self { object, raised: None }
    }

    fn with<T>(
        &mut self,
        work: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Result<T, Box<dyn Error + Send + Sync>> {
        Python::attach(|py| py.check_signals().and_then(|()| work(self.object.bind(py)))).map_err(|error| {
            self.raised.get_or_insert(error);
            "it raised an exception".into()
        })
    }
}

impl KeyValueStore for Store {
    fn set(&mut self, key: &str, value: &[u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        self.with(|store| call(&store.getattr("set")?, (key, PyBytes::new(store.py(), value))).map(drop))
    }

    fn get(&mut self, key: &str) -> Result<Option<Vec<u8>>, Box<dyn Error + Send + Sync>> {
        self.with(|store| {
            let is_there = call(&store.getattr("check")?, (vec![key],))?.is_truthy()?;
            is_there.then(|| call(&store.getattr("get")?, (key,))?.extract()).transpose()
        })
    }
}
