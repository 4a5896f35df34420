//! Which requests may reuse each other's prefixes.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Only prompts of equal scopes share anything. It is a hash, so that a name of any length takes the same room, and
/// no choice of names leads into another scope. The default is that of an engine as it opens.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope([u8; 32]);

impl Scope {
    /// The scope that the host has named within this one.
    pub fn named(self, name: &str) -> Self {
        self.child(b'n', name)
    }

    /// The scope that a request's salt picks within this one. A client chooses it, so it never equals a named one.
    pub(crate) fn salted(self, salt: &str) -> Self {
        self.child(b's', salt)
    }

    /// What other caches tell the scope by.
    pub(crate) fn id(&self) -> &[u8; 32] {
        &self.0
    }

    fn child(self, kind: u8, text: &str) -> Self {
        Self(Sha256::new().chain_update(self.0).chain_update([kind]).chain_update(text).finalize().into())
    }
}
