//! How many tokens an image becomes, and where they stand in a prompt.

use std::ops::Range;

use super::{Image, MOST_ASPECT};

/// An image's tokens, row by row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }
}

/// The sizes that images are scaled to.
#[derive(Debug, Clone, Copy)]
pub struct Sizing {
    /// The pixels along a side of the square that one token stands for.
    pub cell: usize,
    pub min_tokens: usize,
    pub max_tokens: usize,
}

impl Sizing {
    /// The nearest whole cells, unless those are too many or too few. The steps are those of transformers, in which a
    /// quotient that is whole may round either way.
    pub fn grid(self, width: usize, height: usize) -> Grid {
        let cell = self.cell as f64;
        let area = (width * height) as f64;
        let area_of = |tokens: usize| (tokens * self.cell * self.cell) as f64;
        let cells = |count: &dyn Fn(f64) -> f64| {
            let [rows, columns] = [height, width].map(|side| count(side as f64) as usize);
            Grid { rows, columns }
        };
        let nearest = cells(&|side| (side / cell).round_ties_even());
        if nearest.tokens() > self.max_tokens {
            cells(&|side| (side / (area / area_of(self.max_tokens)).sqrt() / cell).floor().max(1.0))
        } else if nearest.tokens() < self.min_tokens {
            cells(&|side| (side * (area_of(self.min_tokens) / area).sqrt() / cell).ceil())
        } else {
            nearest
        }
    }

    /// No grid is larger. It is `max_tokens` unless that is so low that a narrow image's short side rounds it up.
    pub fn most_tokens(self) -> usize {
        let longest = |tokens: usize| (MOST_ASPECT * tokens).isqrt() + 1;
        let enlarged = self.min_tokens + longest(self.min_tokens) + self.min_tokens.isqrt() + 2;
        self.max_tokens.max(longest(self.max_tokens)).max(enlarged)
    }
}

/// An image in a prompt.
#[derive(Debug, Clone)]
pub struct Placement {
    pub image: Image,
    /// The number of its message, by which errors name it.
    pub message: usize,
    /// The position of its first token.
    pub start: usize,
    pub grid: Grid,
}

impl Placement {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid.tokens()
    }
}
