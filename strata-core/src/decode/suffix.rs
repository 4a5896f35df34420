//! Drafts by copying what followed the conversation's last tokens where they appeared before.

/// The fewest tokens that make a match.
pub const SHORTEST: usize = 3;
/// Matches are not measured beyond this length.
const LONGEST: usize = 48;
const INDEX_BITS: u32 = 16;

/// For each run of [`SHORTEST`] tokens, where it last ended. Colliding runs overwrite each other.
#[derive(Default)]
pub struct SuffixIndex {
    ends: Vec<u32>,
    indexed: usize,
}

impl SuffixIndex {
    /// The tokens that may come next, without end, each with the length of the match that it would extend.
    /// `tokens` only ever grows from one call to the next.
    pub fn continuation<'a>(&mut self, tokens: &'a [u32]) -> impl Iterator<Item = (u32, usize)> + use<'a> {
        let (end, length) = self.find(tokens).unwrap_or((tokens.len(), 0));
        tokens[end..].iter().copied().cycle().zip(length..)
    }

    fn find(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        self.ends.resize(1 << INDEX_BITS, 0);
        for end in self.indexed.max(SHORTEST)..tokens.len() {
            self.ends[bucket(&tokens[end - SHORTEST..end])] = end as u32;
        }
        self.indexed = tokens.len();
        let end = self.ends[bucket(tokens.last_chunk::<SHORTEST>()?)] as usize;
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(LONGEST).take_while(|(earlier, recent)| earlier == recent).count();
        (length >= SHORTEST).then_some((end, length))
    }
}

fn bucket(run: &[u32]) -> usize {
    let hash = run.iter().fold(0u64, |hash, &token| (hash ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (hash >> (u64::BITS - INDEX_BITS)) as usize
}
