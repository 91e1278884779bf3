//! The handshake's cryptography: Noise `NNpsk0`, keyed by a secret.

use blake2::{Blake2s256, Digest};
use snow::{
    Builder, HandshakeState, TransportState,
    params::{CipherChoice, DHChoice, HashChoice},
    resolvers::{CryptoResolver, DefaultResolver},
    types::{Cipher, Dh, Hash, Random},
};

use crate::{
    os,
    transport::cipher::{Secret, Secrets},
    wire::handshake::Request,
};

const PATTERN: &str = "Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s";
/// An upper bound on what Noise adds to a message: a public key and a tag.
const OVERHEAD: usize = 64;

/// Writes or reads one message, before or after the key exchange, and returns the length of the output.
type Step<State> = fn(&mut State, &[u8], &mut [u8]) -> Result<usize, snow::Error>;

#[derive(Clone, Copy)]
pub struct SharedKey([u8; 32]);

impl SharedKey {
    pub fn from_secret(secret: &[u8]) -> Self {
        Self(Blake2s256::new().chain_update("lanewire key").chain_update(secret).finalize().into())
    }
}

/// One side of a handshake. `None` from any method means that the other side does not hold the key.
pub enum Noise {
    Handshaking(Box<HandshakeState>),
    /// The key exchange is complete. Also holds the secrets of the rail that the connection may become.
    Keyed(Box<(TransportState, Secrets)>),
    Failed,
}

impl Noise {
    /// `worker` is the id that the request asks for, to which the keys are bound.
    pub fn new(key: SharedKey, worker: u64, is_dialler: bool) -> Self {
        let prologue = Request::prologue(worker);
        let build = || {
            let builder = Builder::with_resolver(PATTERN.parse()?, Box::new(Resolver))
                .prologue(&prologue)?
                .psk(0, &key.0)?;
            if is_dialler { builder.build_initiator() } else { builder.build_responder() }
        };
        build().map_or(Self::Failed, |state| Self::Handshaking(Box::new(state)))
    }

    pub fn seal(&mut self, clear: &[u8]) -> Option<Vec<u8>> {
        self.process(clear, HandshakeState::write_message, TransportState::write_message)
    }

    pub fn open(&mut self, sealed: &[u8]) -> Option<Vec<u8>> {
        self.process(sealed, HandshakeState::read_message, TransportState::read_message)
    }

    pub fn secrets(&self) -> Option<Secrets> {
        if let Self::Keyed(keyed) = self { Some(keyed.1.clone()) } else { None }
    }

    fn process(
        &mut self,
        input: &[u8],
        before: Step<HandshakeState>,
        after: Step<TransportState>,
    ) -> Option<Vec<u8>> {
        let mut bytes = vec![0; input.len() + OVERHEAD];
        let len = match self {
            Self::Handshaking(state) => before(state, input, &mut bytes).ok()?,
            Self::Keyed(keyed) => after(&mut keyed.0, input, &mut bytes).ok()?,
            Self::Failed => return None,
        };
        *self = match std::mem::replace(self, Self::Failed) {
            Self::Handshaking(mut state) if state.is_handshake_finished() => {
                let (first, second) = state.dangerously_get_raw_split();
                let keys = if state.is_initiator() { [first, second] } else { [second, first] };
                let [outbound, inbound] = keys.map(|key| Secret::new(&key));
                Self::Keyed(Box::new((state.into_transport_mode().ok()?, Secrets { outbound, inbound })))
            }
            unchanged => unchanged,
        };
        bytes.truncate(len);
        Some(bytes)
    }
}

/// The library's algorithms, with randomness from `os`.
struct Resolver;

impl Random for Resolver {
    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), snow::Error> {
        os::fill_random(bytes).map_err(|_| snow::Error::Rng)
    }
}

impl CryptoResolver for Resolver {
    fn resolve_rng(&self) -> Option<Box<dyn Random>> {
        Some(Box::new(Self))
    }

    fn resolve_dh(&self, choice: &DHChoice) -> Option<Box<dyn Dh>> {
        DefaultResolver.resolve_dh(choice)
    }

    fn resolve_hash(&self, choice: &HashChoice) -> Option<Box<dyn Hash>> {
        DefaultResolver.resolve_hash(choice)
    }

    fn resolve_cipher(&self, choice: &CipherChoice) -> Option<Box<dyn Cipher>> {
        DefaultResolver.resolve_cipher(choice)
    }
}
