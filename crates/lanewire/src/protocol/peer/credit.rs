//! The credit between a worker and one peer, in each direction. The worker's budget decides how much is granted.

/// What a waiting message costs beside its payload.
const OVERHEAD: usize = 160;
pub const FIRST_WINDOW: usize = 32 << 10;

#[inline(always)]
pub fn cost(len: usize) -> usize {
    len.wrapping_add(OVERHEAD)
}

#[inline(always)]
pub fn cost_of_all(messages: usize, bytes: usize) -> usize {
    messages * OVERHEAD + bytes
}

/// The credit that this worker may spend on the peer.
#[derive(Default)]
pub struct SendCredits {
    left: usize,
    request: CreditRequest,
}

/// The state of the sender's request for more credit.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CreditRequest {
    #[default]
    None,
    Sent,
    Denied,
}

impl SendCredits {
    pub fn new(left: usize) -> Self {
        Self { left, request: CreditRequest::None }
    }

    #[inline(always)]
    pub fn covers(&self, cost: usize) -> bool {
        self.left >= cost
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: usize) {
        self.left -= cost;
    }

    pub fn request(&self) -> CreditRequest {
        self.request
    }

    pub fn note_request(&mut self) {
        self.request = CreditRequest::Sent;
    }

    /// An amount of 0 refuses a request for credit.
    pub fn add(&mut self, amount: usize) {
        self.left = self.left.saturating_add(amount);
        self.request = if amount == 0 { CreditRequest::Denied } else { CreditRequest::None };
    }

    /// Gives up all that is above `kept`, and says how much that was.
    pub fn release_above(&mut self, kept: usize) -> usize {
        let amount = self.left.saturating_sub(kept);
        self.left -= amount;
        amount
    }
}

/// The credit that this worker has granted to the peer.
#[derive(Default)]
pub struct Grant {
    /// Granted and not yet seen to be spent.
    left: usize,
    /// What a renewal raises `left` to.
    window: usize,
}

impl Grant {
    pub fn left(&self) -> usize {
        self.left
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn set_window(&mut self, window: usize) {
        self.window = window;
    }

    /// Fills the window with at most `available`, and says how much that took.
    pub fn top_up(&mut self, available: usize) -> usize {
        let amount = self.window.saturating_sub(self.left).min(available);
        self.left += amount;
        amount
    }

    /// False if the sender has spent more than it had.
    #[inline(always)]
    pub fn spend(&mut self, len: usize) -> bool {
        self.left.checked_sub(cost(len)).map(|left| self.left = left).is_some()
    }

    /// Takes up to `amount` out of the grant, and says how much that was.
    #[inline(always)]
    pub fn take(&mut self, amount: usize) -> usize {
        let amount = amount.min(self.left);
        self.left -= amount;
        amount
    }

    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.left < self.window / 2
    }

    pub fn is_soon_low(&self) -> bool {
        self.left < self.window - self.window / 4
    }
}
