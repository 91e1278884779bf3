//! Tasks that the engine owns.

use std::time::Duration;

use super::guard::EngineGuard;
use crate::protocol::{OpId, Task, TaskBody};

impl EngineGuard<'_> {
    /// Makes a task an operation, and drops the earlier ones that the service thread has ended. An owner whose
    /// requests have all ended before it waits takes no turn that would.
    pub fn start_owned(&mut self, task: Box<dyn Task>, timeout: Option<Duration>) -> OpId {
        // First, as a buffer's drop may panic, and the task's operations point into it.
        let op = self.engine.start_task(TaskBody::Owned(task), timeout);
        self.owner_state.handlers.run_deferred_drops(&mut self.engine);
        op
    }
}
