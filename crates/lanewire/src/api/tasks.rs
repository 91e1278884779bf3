//! Tasks that the engine owns.

use std::time::Duration;

use super::guard::EngineGuard;
use crate::protocol::{OpId, Task, TaskBody};

impl EngineGuard<'_> {
    /// Starts a task as an operation, and drops earlier tasks that the service thread has finished. Those
    /// would otherwise pile up if every request completes before the owner waits, as the owner then takes no
    /// turn.
    pub fn start_owned(&mut self, task: Box<dyn Task>, timeout: Option<Duration>) -> OpId {
        // Start the task first: dropping a buffer may panic, and must not drop this task while its operations
        // point into it.
        let op = self.engine.start_task(TaskBody::Owned(task), timeout);
        self.owner_state.handlers.run_deferred_drops(&mut self.engine);
        op
    }
}
