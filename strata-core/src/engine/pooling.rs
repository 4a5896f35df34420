//! An embedding is the final hidden states of a text's tokens, pooled into one vector.

use std::ops::Range;
use std::sync::mpsc::SyncSender;
use std::vec;

use crate::Result;
use crate::config::Pooling;
use crate::error::ensure;
use crate::model::Model;
use crate::text::Cancellation;

type Reply = SyncSender<Result<Vec<Vec<f32>>>>;

/// A batch of inputs, which are prefilled one after the other.
pub struct Embedding {
    pooling: Pooling,
    normalize: bool,
    waiting: vec::IntoIter<Vec<u32>>,
    /// The present input's pooled states so far.
    sum: Vec<f64>,
    vectors: Vec<Vec<f32>>,
    pub cancellation: Cancellation,
    reply: Reply,
}

impl Embedding {
    /// `waiting` are the inputs after the first.
    pub fn new(
        pooling: Pooling,
        dimensions: usize,
        normalize: bool,
        waiting: Vec<Vec<u32>>,
        cancellation: Cancellation,
        reply: Reply,
    ) -> Self {
        let sum = vec![0.0; dimensions];
        Self { pooling, normalize, waiting: waiting.into_iter(), sum, vectors: Vec::new(), cancellation, reply }
    }

    /// Takes in a pass over these positions of an input of so many `tokens`.
    pub fn follow(&mut self, model: &mut Model, tokens: usize, pass: Range<usize>) -> Result<()> {
        let pooled = match self.pooling {
            Pooling::Mean => 0..tokens,
            Pooling::First => 0..1,
            Pooling::Last => tokens - 1..tokens,
        };
        let rows = pooled.start.saturating_sub(pass.start)..pooled.end.min(pass.end).saturating_sub(pass.start);
        if !rows.is_empty() {
            let states = model.hidden_states(rows.end)?;
            for state in states.chunks(states.len() / rows.end).skip(rows.start) {
                self.sum.iter_mut().zip(state).for_each(|(sum, &value)| *sum += f64::from(value));
            }
        }
        if pass.end == tokens {
            let length = self.sum.iter().map(|value| value * value).sum::<f64>().sqrt();
            ensure!(length.is_finite(), Numeric, "the model gave an embedding that is not finite");
            let divisor = if self.normalize && length > 0.0 { length } else { pooled.len() as f64 };
            self.vectors.push(self.sum.iter_mut().map(|sum| (std::mem::take(sum) / divisor) as f32).collect());
        }
        Ok(())
    }

    pub fn next_input(&mut self) -> Option<Vec<u32>> {
        self.waiting.next()
    }

    pub fn end(self, outcome: Result<()>) {
        self.reply.send(outcome.map(|()| self.vectors)).ok();
    }
}
