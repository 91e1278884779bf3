// The public API. The simulator, which compiles the same modules, includes it too.

pub use api::{
    Active, ActiveMessage, ByteStreams, Call, Claim, CompletionQueue, Context, Counter, DeviceBuffer, Failed,
    LargeMessage, Memory, MemorySupport, MessageBuffer, MessageQueue, Part, PinnedBuffer, Placement, Plan, Queue, Region,
    Reply, ReplyToken, Request, StreamId, Until, WaitPolicy, WaitStep, Waker, Worker, raw,
};
pub use api::{CallId, PeerEvents};
#[doc(hidden)]
pub use api::status;
pub use config::{ContextBuilder, Setting, SettingSource};
pub use error::{Error, ErrorKind, Result};
pub use redaction::redact;
pub use job::{
    Combine, DeviceArray, ElementType, Elements, Grid, Group, Halo, Input, Job, KeyValueStore, Made, NamedFunction, Output,
    Side, StagedHalo, Torus,
};
pub use memory::{BFloat16, Bool, Complex, Element, Float16, Layout, Number, NumberType, Operation, Payload, Reducible};
pub use message::{Endpoint, Envelope, Filter, Flow, Level, Status};
pub use link::{Drops, LaneChange, LaneStats};
pub use protocol::{PeerEvent, Permit, Stats};
pub use region::{Key, Remote, Rights};
pub use transport::{Resource, verbs::RdmaWork};
pub use wire::address::Address;
pub use wireup::{Choice, Explanation, Role};
