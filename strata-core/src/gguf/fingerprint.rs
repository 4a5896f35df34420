//! A hash that saved conversations store, so it is the same on every system and with every compiler.

use sha2::{Digest, Sha256};

#[derive(Default)]
pub struct Fingerprint(Sha256);

impl Fingerprint {
    pub fn add(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> u64 {
        u64::from_le_bytes(*self.0.finalize().first_chunk().expect("a digest is longer"))
    }
}
